import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import {
  ago,
  cost,
  counted,
  dateAndTime,
  duration,
  fromNow,
  now,
  roughly,
  sentence,
} from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { treeOf } from "../core/stream.js";
import { badge, card, code, facts, notice, problem, statusOf, toneOf } from "../parts/basics.js";
import { bigValue } from "../parts/big-values.js";
import { graph } from "../parts/graph.js";
import { holdUps } from "../parts/hold-ups.js";
import { whenRead } from "../parts/lists.js";
import { timeline } from "../parts/timeline.js";
import { callValue } from "../parts/values.js";
import { messages } from "./run-messages.js";
import { output } from "./run-output.js";
import { steering } from "./steering.js";

const OLD_SECONDS = 3600; // by when its first event may have passed its retention
const UNFINISHED = ["waiting", "running", "deferred"];

export function run({ id, query: { capability } }) {
  return whenRead(live(path`runs/${id}`, { capability }, { seconds: 1 }), (run) => {
    const [tree, { buttons, outcomes }] = [treeOf(run), steering(run)];
    const related = live(path`runs/${id}/related`, { capability: run.capability }).data;
    return h(
      "div.stack.page",
      { key: `${run.capability} ${id}` },
      h(
        "header.row.spread",
        h(
          "div.row",
          h("h1", run.key ?? run.run_id),
          badge(statusOf(run)),
          run.decision && badge(run.decision),
        ),
        h("div.row", buttons),
      ),
      run.title && h("p.prose.subject", run.title),
      outcomes,
      about(run, tree),
      standing(run),
      holdUps(run, tree),
      related && links(related),
      tree.plan?.tasks.length > 0 && plan(tree.plan),
      messages(run),
      timeline(run, tree),
      h(
        "div.columns",
        h("div.stack", input(run, tree), scores(tree.reviews)),
        output(run, tree, related),
      ),
    );
  });
}

function about(run, tree) {
  return facts({
    Capability: h("a", { href: link(["runs"], { capability: run.capability }) }, run.capability),
    Customer:
      run.customer && h("a", { href: link(["runs"], { search: run.customer }) }, run.customer),
    Schedule: run.schedule && h("a", { href: link(["schedules", run.schedule]) }, run.schedule),
    Priority: run.priority && badge(run.priority),
    Tenant: run.tenant,
    [run.not_before ? "Accepted" : "Began"]: run.started_at && ago(run.started_at),
    "Not before": run.not_before && `${dateAndTime(run.not_before)}, ${fromNow(run.not_before)}`,
    Took: run.ended_at && duration(run.ended_at - run.started_at),
    "So far": !run.ended_at && !run.not_before && run.started_at && roughly(now() - run.started_at),
    Retried: run.revision > 0 && counted(run.revision, "time"),
    "Continued as new": run.continued && counted(run.continued, "time"),
    // The tree of a run that has continued lacks its earlier calls, so their sum would be too low.
    Cost: cost(run.ended_at || run.continued ? run.usage : spentIn(tree.root)),
    "Called by": run.parent && h("a.mono", { href: runLink(run.parent) }, run.parent),
    Run: run.key && h("code", run.run_id),
    Actions: h(
      "a",
      { href: link(["activity"], { run: run.run_id, capability: run.capability }) },
      "Who did what",
    ),
  });
}

/** By the calls that have ended, without counting one that an ended run above it has counted. */
function spentIn(call) {
  if (!call || call.ended) return call?.usage ?? {};
  const parts = call.children.map(spentIn);
  return Object.fromEntries(
    ["tokens", "usd"].map((name) => [
      name,
      parts.reduce((sum, part) => sum + (part[name] ?? 0), 0),
    ]),
  );
}

function standing({ status, detail, revision, cancelling, erased }) {
  if (erased)
    return notice("Its subject's data has been erased, so it cannot go on or be retried.");
  if (!detail) return null;
  if (status === "failed")
    return problem(revision > 0 ? "It was retried, and failed again: " : "It failed: ", detail);
  if (status === "parked") return problem("The deployed code cannot go on with it: ", detail);
  if (cancelling || status === "cancelled") return notice(sentence(detail));
  return h("p.soft", sentence(status === "waiting" ? `waiting ${detail}` : detail));
}

function links({ started_by, started, questions }) {
  const toRun = (how) => (run) =>
    h(
      "li",
      `${how} `,
      h("a", { href: runLink(run.run_id, run.capability) }, `${run.capability} ${run.key ?? ""}`),
      " ",
      badge(statusOf(run)),
    );
  function toQuestion({ id, text, state, pending }) {
    const whileOpen = pending.length ? "pending" : "waiting";
    const href = link(["inbox", id]);
    return h(
      "li",
      "Question: ",
      h("a", { href }, text),
      " ",
      badge(state === "open" ? whileOpen : state),
    );
  }
  const items = [
    started_by && toRun("Started by")(started_by),
    ...started.map(toRun("Started")),
    ...questions.map(toQuestion),
  ].filter(Boolean);
  return items.length > 0 && card("Related", h("ul", items));
}

function plan({ call, tasks }) {
  const nodes = tasks.map(({ id, by, status }) => {
    const shown = call.ended && UNFINISHED.includes(status) ? "stopped" : String(status);
    const label = h("div", h("strong.clip", String(id)), h("p.soft.small.clip", String(by)));
    return { id, tone: toneOf(shown), content: [label, badge(shown)] };
  });
  const edges = tasks.flatMap(({ id, after }) =>
    [after ?? []].flat().map((from) => ({ from, to: id })),
  );
  return card("Plan", graph("Tasks", nodes, edges));
}

/** The event's comes first, since only that has been redacted. */
function input(run, tree) {
  if (run.big_input) return card("Input", bigValue(run.big_input, "input"));
  if (tree.root?.input)
    return card(run.continued ? "First input" : "Input", callValue(run, tree.root, "input"));
  const isLastResort =
    tree.isComplete || tree.calls.size > 0 || now() - run.started_at > OLD_SECONDS;
  return (
    run.input != null &&
    isLastResort &&
    card(run.continued ? "Current input" : "Input", code(run.input))
  );
}

function scores(reviews) {
  const row = ({ round, score, accepted }) =>
    h(
      "div.row",
      `Round ${round}`,
      h("meter", { value: Number(score) || 0, "aria-label": `Score of round ${round}` }),
      Number(score).toFixed(2),
      badge(accepted ? "accepted" : "sent back"),
    );
  return reviews.length > 0 && card("The judge's scores", reviews.map(row));
}
