// A row for each call, with a bar for each attempt, and a row for each of its steps.

import { h } from "../core/dom.js";
import { cost, count, counted, duration, now } from "../core/format.js";
import { link } from "../core/links.js";
import { hold } from "../core/screen.js";
import { badge, facts, toneOf } from "./basics.js";
import { describeBig } from "./big-values.js";
import { callValue } from "./values.js";

const MAX_ROWS = 500;
const MAX_STEP_ROWS = 50;
const LIVE_CHARACTERS = 600;

export function timeline(run, tree) {
  const all = [...tree.inOrder()];
  const [first, last] = [
    tree.root?.keptSince ?? tree.root?.called,
    tree.root?.ended ?? run.ended_at ?? now(),
  ];
  const at = (time) =>
    (100 * Math.min(Math.max(time - first, 0), last - first)) / Math.max(last - first, 0.001);
  const span = (from, to) => ({ left: `${at(from)}%`, width: `${at(to ?? last) - at(from)}%` });
  const opened = hold(`opened calls ${run.run_id}`, () => new Set());
  const note =
    all.length > MAX_ROWS
      ? `The first ${MAX_ROWS} of ${count(all.length)} calls`
      : all.length
        ? tree.root.keptSince && "Its latest calls"
        : whyEmpty(run, tree);
  return h(
    "section.card.flush.timeline",
    h("header.row.spread", h("h2", "Timeline"), h("span.soft.small", note)),
    all.slice(0, MAX_ROWS).map(([call, depth]) => {
      const ontoggle = (event) => (event.target.open ? opened.add(call) : opened.delete(call));
      const said = !call.ended && call.passages.at(-1);
      return h(
        "div",
        { key: call.id, "data-call": call.name },
        beginsRound(call) && h("p.live.continued", "Continued as new"),
        h(
          "details.call",
          { ontoggle },
          summary(call, depth, span, last),
          opened.has(call) && h("div.columns", about(run, call)),
        ),
        stepRows(call, depth, span),
        said &&
          h(
            `p.live.prose.${said.kind === "thinking" ? "thinking" : ""}`,
            said.text.slice(-LIVE_CHARACTERS),
          ),
      );
    }),
    tree.root?.continued > (tree.root?.children.at(-1)?.round ?? 0) &&
      h("p.live.continued", "Continued as new"),
  );
}

function beginsRound(call) {
  const siblings = call.round > 0 ? call.parent.children : [];
  return call.round > (siblings[siblings.indexOf(call) - 1]?.round ?? call.round);
}

function whyEmpty(run, tree) {
  if (run.erased) return "Its events have been erased";
  return tree.isComplete ? "Its events have passed their retention" : "No events yet";
}

function summary(call, depth, span, last) {
  const bars = call.attempts.map(({ began, ended, status }) =>
    h(`div.bar.${toneOf(status)}`, {
      style: span(began ?? (call.attempts.length > 1 ? ended : call.called), ended),
    }),
  );
  const status = call.status !== "completed" && h("span.soft.small", ` ${call.status}`);
  return h(
    "summary",
    h(
      `span.name.clip.${toneOf(call.status)}`,
      { style: { paddingLeft: `${depth * 14}px` } },
      call.name,
      status,
    ),
    h("div.track", h("div.whole", { style: span(call.called, call.ended) }), bars),
    h("span.soft.small", duration((call.ended ?? last) - call.called)),
  );
}

function stepRows(call, depth, span) {
  const steps = [...call.steps.values()];
  const earlier = steps.length - MAX_STEP_ROWS;
  const indent = { paddingLeft: `${depth * 14 + 29}px` };
  return [
    earlier > 0 && h("p.live", `${count(earlier)} earlier steps`),
    steps
      .slice(-MAX_STEP_ROWS)
      .map(({ name, began, ended, output }) =>
        h(
          "div.step.soft.small",
          { title: describeBig(output) ?? output },
          h("span.clip", { style: indent }, name),
          h("div.track", h(`div.${toneOf("completed")}`, { style: span(began, ended) })),
          h("span", duration(ended - began)),
        ),
      ),
  ];
}

function about(run, call) {
  const part = (title, content) => content && h("div.stack", h("h3", title), content);
  const said = call.passages.map(({ kind, text }) =>
    h(kind === "thinking" ? "p.prose.thinking" : "p.prose", text),
  );
  const failures = call.attempts
    .filter((each) => each.failure)
    .map((each) => h("p.problem", `Attempt ${each.number}: ${each.failure.message}`));
  return [
    part(
      "Call",
      facts({
        Status: badge(call.status),
        Attempts: call.attempts.length > 1 && String(call.attempts.length),
        "Continued as new": call.continued > 0 && counted(call.continued, "time"),
        Cost: cost(call.usage),
        Id: h("code", call.id),
        Question:
          call.question && h("a", { href: link(["inbox", call.question]) }, "Open in the inbox"),
      }),
    ),
    part("Input", callValue(run, call, "input")),
    part("Output", callValue(run, call, "output")),
    part("Errors", failures.length > 0 && failures),
    part("Said", said.length > 0 && said),
  ];
}
