// A customer can write again while their ticket waits. Triage then withdraws its question, and asks
// a new one.

import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { link } from "../core/links.js";
import { live } from "../core/live.js";
import { problem } from "../parts/basics.js";

const MAX_LOOKED_AT = 50;

/** For a question that is still open only because triage has yet to read the follow-up. */
export function followUpWarning(asked) {
  const { id } = asked.context.ticket;
  const unread = live("backlog", { words: id, limit: MAX_LOOKED_AT }, { seconds: 3 }).data;
  const isUnread = unread?.requests.some(({ name }) => name === id);
  const isUnderWay = laterRuns(asked).some((run) => !run.ended_at && run.capability === "triage");
  if (!isUnread && !isUnderWay) return null;
  return problem(
    "Another message has come on this ticket, and triage has not dealt with it yet. ",
    h("a", { href: link(["runs"], { search: id }) }, "See it before you answer"),
  );
}

/** A link to the question that has taken this one's place. `typed` goes along, if there is any. */
export function replacement(asked, typed) {
  const run = laterRuns(asked).find(({ decision }) => decision === "escalated");
  const related = run && live(path`runs/${run.run_id}/related`, { capability: run.capability });
  const next = related?.data?.questions[0];
  if (!next) return null;
  const reply = draft(`reply ${next.id}`);
  const isCarried = typed && !reply.isEdited && next.state === "open";
  return h(
    "a",
    { href: link(["inbox", next.id]), onclick: () => isCarried && reply.set(typed) },
    isCarried ? "Take your text to the new question" : "Open the new question",
  );
}

/** Newest first. */
function laterRuns({ context: { ticket, run_id }, asked_at }) {
  const runs =
    live("runs", { search: ticket.id, limit: MAX_LOOKED_AT }, { seconds: 3 }).data?.runs ?? [];
  const isLater = (run) => (run.ended_at ?? Number.POSITIVE_INFINITY) > asked_at;
  return runs.filter((run) => run.key === ticket.id && run.run_id !== run_id && isLater(run));
}
