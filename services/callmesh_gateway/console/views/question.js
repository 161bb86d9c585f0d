// One question: what is asked, the way to answer it, and what became of it.

import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, cost, now, roughly } from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { card, code, facts } from "../parts/basics.js";
import { bigValue } from "../parts/big-values.js";
import { formFor } from "../parts/form.js";
import { whenRead } from "../parts/lists.js";
import { answerForm, answering, answerSlot, MAIN } from "./answer.js";
import { escalation, isEscalation } from "./escalation.js";

const ENDINGS = {
  expired: "Nobody answered this in time",
  withdrawn: "This question was withdrawn, and takes no answer",
};

/** `neighboursOf` gives the addresses `{all, previous, next}` for a question. */
export function question(id, neighboursOf) {
  const content = whenRead(live(path`inbox/${id}`), (asked) => sheet(asked, neighboursOf(asked)));
  return h("div.stack.question", { key: id }, content);
}

function sheet(asked, around) {
  const kind = (isEscalation(asked) ? escalation : plain)(asked);
  const { isSent, isTaken, outcome, warning, comment } = kind.answer;
  const isOpen = asked.state === "open";
  const summary = [
    h("h2.prose.subject", kind.title),
    kind.lead,
    facts({ ...kind.facts, ...about(asked) }),
  ];
  const reply = [
    isOpen
      ? answerForm(kind.controls, comment, h("div.row", kind.buttons), !isTaken && kind.help)
      : closed(asked, kind),
    isOpen && isTaken && !isSent && h("p.soft", "Someone else's answer is waiting for a worker."),
    outcome,
    (isTaken || !isOpen) && onward(around, isSent),
  ];
  return [
    steps(around),
    warning,
    kind.warning,
    h("section.card", summary),
    h("div.columns", kind.evidence && h("div.stack", kind.evidence), h("div.stack", reply)),
  ];
}

function steps({ all, previous, next }) {
  const step = (text, href, key) =>
    href &&
    h("a", { href, "aria-keyshortcuts": key }, text, h("kbd", { "aria-hidden": "true" }, key));
  return h(
    "p.row.steps",
    h("a.narrow", { href: all }, "All questions"),
    step("Previous", previous, "k"),
    step("Next", next, "j"),
  );
}

function onward({ all, next }, takesFocus) {
  const onmount = (element) => takesFocus && element.focus();
  return h(
    "p",
    h("a.button", { href: next || all, onmount }, next ? "Next question" : "Back to the inbox"),
  );
}

const about = (asked) => ({
  Asked: ago(asked.asked_at),
  "Expires in": asked.state === "open" && asked.deadline && roughly(asked.deadline - now()),
  "Spent so far": cost(asked.spent),
});

function closed({ state, answer }, kind) {
  return card(
    answer ? `Answered by ${answer.by}` : ENDINGS[state],
    kind.ending(),
    answer?.comment && h("p.prose.soft", `Comment: ${answer.comment}`),
  );
}

/** An approval, or any question that a run has asked. */
function plain(asked) {
  const { id, text, context, approval, answer_schema, root, key, capability } = asked;
  const answer = answering(asked, text.slice(0, 80));
  const form = !approval && formFor(answerSlot(id), answer_schema, "answer");
  const shown = asked.big_context
    ? bigValue(asked.big_context, "input")
    : h("div.whole-value", code(context));
  return {
    answer,
    title: text,
    facts: {
      From: h("a", { href: runLink(root) }, key ? `${capability} ${key}` : capability),
      Queue: h("a", { href: link(["inbox"], { queue: asked.queue }) }, asked.queue),
    },
    evidence: context != null && card(approval ? "Its input" : "Context", shown),
    controls: form?.element,
    buttons: approval
      ? [
          answer.button("Approve", () => true, MAIN),
          answer.button("Reject", () => false, { kind: "danger" }),
        ]
      : answer.button("Answer", form.read, MAIN),
    ending: () => [
      asked.answer &&
        (approval
          ? h("p", asked.answer.value ? "Approved." : "Rejected.")
          : code(asked.answer.value)),
      !answer.isSent &&
        form &&
        form.typed.length > 0 &&
        h("details", h("summary", "What you had typed, which was not sent"), form.typed.map(code)),
    ],
  };
}
