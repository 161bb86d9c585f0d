// One message, and all that the capability and the agents below it have said in reply.

import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { treeOf } from "../core/stream.js";
import { problem } from "../parts/basics.js";
import { bigValue, describeBig } from "../parts/big-values.js";
import { gist, holdUps } from "../parts/hold-ups.js";
import { whenRead } from "../parts/lists.js";
import { outcomeIn } from "../parts/outcomes.js";
import { slotOf } from "./steering.js";

const STYLES = { token: "p.prose", thinking: "p.prose.thinking" };

/** `said` is known only in the tab that sent it. Any other takes it from the run. */
export function turn(source, said) {
  const run = source.data;
  const tree = run && treeOf(run);
  const mine = said ?? (tree?.root?.input && saidIn(tree.root.input)) ?? run?.title;
  const reply = (run) => [
    voices(tree, run.text),
    holdUps(run, tree),
    outcomeIn(slotOf(run, "Cancel")),
    ending(run),
    h("a.small", { href: runLink(run.run_id, run.capability) }, "See the run"),
  ];
  return [mine && h("p.bubble.mine.prose", mine), h("div.reply", whenRead(source, reply))];
}

function ending({ result, text, status, cancelling, big_output }) {
  if (!result)
    return status !== "pending" && h("p.soft.small", cancelling ? "Stopping…" : "Working…");
  if (result.error)
    return status === "cancelled"
      ? h("p.soft", "Stopped.")
      : problem("There is no answer: ", gist(result.error));
  if (big_output) return bigValue(big_output, "output");
  const { stopped = "answer", decision, reason } = result.output ?? {};
  if (stopped !== "answer")
    return problem("There is no answer: ", gist({ message: String(reason ?? stopped) }));
  return [
    h("p.bubble.prose", text),
    decision === "escalated" && reason && h("p.soft.small", sentence(String(reason))),
  ];
}

/** A model's words belong to the agent that called it. */
const speakerOf = (call) => (call.isModel && call.parent) || call;

function voices(tree, answer) {
  const all = [];
  for (const passage of tree.passages) {
    const speaker = speakerOf(passage.call);
    // The answer has often been streamed already, and need not stand twice.
    if (passage.kind === "token" && passage.text === answer && speaker === tree.root) continue;
    if (all.at(-1)?.speaker !== speaker) all.push({ speaker, lines: [] });
    const { lines } = all.at(-1);
    if (lines.at(-1)?.text !== passage.text) lines.push(passage);
  }
  const line = ({ call, kind, text }) =>
    h(
      STYLES[kind] ?? "p.prose.soft.small",
      text,
      kind === "asked" &&
        call.question && [
          " ",
          h("a", { href: link(["inbox", call.question]) }, "Open in the inbox"),
        ],
    );
  return all.map(({ speaker, lines }) =>
    h("div.voice", h("strong", speaker.name), lines.map(line)),
  );
}

function saidIn(input) {
  if (describeBig(input)) return describeBig(input);
  try {
    const value = JSON.parse(input);
    return (
      [value, value.task, value.body, value.text, value.messages?.[0]?.text].find(
        (each) => typeof each === "string",
      ) ?? input
    );
  } catch {
    return null;
  }
}
