import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { badge, heading } from "../parts/basics.js";
import { nothing, pages, table, whenRead } from "../parts/lists.js";

const PAGE = 100;
const MAX_SUBJECTS = 100;

export function activity({ query: { before, run, capability } }) {
  const list = (subject) =>
    whenRead(live("audit", { before, subject, limit: PAGE }), (entries) => {
      const last = entries.length === PAGE && entries.at(-1);
      return [
        entries.length
          ? table("Actions", entries, ({ position }) => position, COLUMNS)
          : none(before, run),
        pages({
          Latest: before && link(["activity"], { run, capability }),
          Earlier: last && link(["activity"], { run, capability, before: last.position }),
        }),
      ];
    });
  if (!run) return [heading("Activity"), list()];
  const related = live(path`runs/${run}/related`, { capability });
  return [
    heading("Activity", h("a", { href: "#/activity" }, "Show all activity")),
    whenRead(related, ({ started, questions }) => {
      const ids = [run, ...questions.map(({ id }) => id), ...started.map(({ run_id }) => run_id)];
      return list(ids.slice(0, MAX_SUBJECTS));
    }),
  ];
}

function none(before, run) {
  const title = before
    ? "There is nothing earlier"
    : run
      ? "Nobody has acted on this through a gateway"
      : "Nobody has done anything yet";
  return nothing(
    title,
    "What is asked of a gateway is recorded here, with its outcome. The command line records only erasures.",
  );
}

const COLUMNS = {
  When: ({ at }) => new Date(at * 1000).toLocaleString(),
  Who: ({ by }) => by,
  "Asked to": (entry) =>
    h(
      "div.clip",
      `${entry.action.replace("_schedule", "")} `,
      subjectOf(entry),
      h(
        "p.soft.small.clip",
        [entry.subject && entry.capability, entry.detail].filter(Boolean).join(" · "),
      ),
    ),
  Outcome: ({ state, reason }) =>
    h(
      "div.wraps",
      badge(state),
      h(
        "p.soft.small",
        state === "pending" ? "No worker has read it yet." : reason && sentence(reason),
      ),
    ),
};

function subjectOf({ action, capability, subject, title }) {
  if (!subject) return capability;
  const to = (href, text) => h("a", { href }, `${text} `, title || h("span.mono", subject));
  if (action === "erase") return ["the data of subject ", h("span.mono", subject)];
  if (action.endsWith("_schedule")) return to(link(["schedules", subject]), "schedule");
  if (action === "answer") return to(link(["inbox", subject]), "question");
  if (action !== "redrive" && action !== "discard") return to(runLink(subject, capability), "run");
  return subject.includes(" ") ? subject : to(link(["letters", subject]), "dead letter");
}
