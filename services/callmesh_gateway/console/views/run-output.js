// What a run has produced. Text is called a reply only if it is one.

import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { link } from "../core/links.js";
import { badge, card, code, facts, notice, problem } from "../parts/basics.js";
import { bigValue } from "../parts/big-values.js";

export function output({ result, big_output }, tree, related) {
  if (!result || result.error) return null;
  if (big_output) return card("Output", bigValue(big_output, "output"));
  const { output } = result;
  const text = [output?.reply, output?.answer].find((each) => typeof each === "string");
  if (text === undefined && !output?.decision)
    return card("Output", h("div.whole-value", code(output)));
  const plain = (value) => typeof value === "string" && value;
  const unsent = whyUnsent(output, tree, related);
  return card(
    "Output",
    facts({
      Decision: plain(output.decision) && badge(output.decision),
      Category: plain(output.category),
      Priority: plain(output.priority),
      Why: plain(output.reason),
    }),
    unsent,
    text &&
      (unsent
        ? h(
            "details",
            h("summary", "The draft, which this run did not send"),
            h("p.prose.draft", text),
          )
        : h("p.prose", text)),
    Array.isArray(output.sources) &&
      output.sources.length > 0 &&
      h(
        "div.row",
        h("span.soft.small", "Sources"),
        output.sources.map((name) => h("span.badge.calm", String(name))),
      ),
    h("details", h("summary.soft", "As JSON"), h("div.whole-value", code(output))),
  );
}

function whyUnsent(output, tree, related) {
  if (output.decision === "escalated") {
    const question = related?.questions.at(0);
    return notice(
      "This run sent no reply: it left the ticket to a person. ",
      question &&
        h(
          "a",
          { href: link(["inbox", question.id]) },
          question.state === "open" ? "Answer it" : "See what became of it",
        ),
    );
  }
  if (output.stopped && output.stopped !== "answer")
    return problem("It stopped before it had an answer.");
  const receipt = receiptIn(tree);
  const isWithheld =
    output.decision === "answered" && receipt?.written && receipt.written !== "reply";
  return (
    isWithheld &&
    notice("The reply was not sent to the customer. ", receipt.reason && sentence(receipt.reason))
  );
}

/** What triage's `update_ticket` says that it wrote to the helpdesk. */
function receiptIn(tree) {
  const written = tree.root?.children.findLast(({ name }) => name === "update_ticket")?.output;
  return written && !written.endsWith("…") ? JSON.parse(written) : null;
}
