// Talks to an open run's own code: shows its state, and sends it signals.

import { perform } from "../core/actions.js";
import { path, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { sentence } from "../core/format.js";
import { parse } from "../core/json.js";
import { runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { hold } from "../core/screen.js";
import { card, code, field, notice, problem } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { outcomeIn } from "../parts/outcomes.js";

const ANSWER_SECONDS = 10;
const SECRET = "It holds a secret, so it is hidden.";

export function messages(run) {
  const owner = `signal ${run.capability} ${run.run_id}`;
  const memory = hold(owner, () => ({ showsState: false, isSignalling: false, last: null }));
  if (run.kind !== "workflow" || run.erased) return null;
  // The answer stays, since a signal may be what has ended the run.
  if (run.ended_at) return memory.last && card("Signal", answerTo(memory.last));
  return h("div.columns", state(run, memory), signal(run, owner, memory));
}

/** Only on request, since a query can make a worker load the run and replay it. */
function state({ run_id, capability }, memory) {
  const onclick = () => Object.assign(memory, { showsState: !memory.showsState });
  const { data, error } = memory.showsState
    ? live(path`runs/${run_id}/state`, { capability }, { seconds: 3 })
    : {};
  return h(
    "section.card",
    { "aria-label": "State" },
    h(
      "header.row.spread",
      h("h2", "State"),
      h("button", { onclick }, memory.showsState ? "Hide its state" : "Show its state"),
    ),
    error && problem(sentence(error.message), data && " This is its last known state."),
    data && stateIn(data),
    memory.showsState && !data && !error && h("p.soft.loading", { role: "status" }, "Asking…"),
  );
}

function stateIn({ value, hidden }) {
  if (hidden) return notice(SECRET);
  const queries = Object.entries(value ?? {});
  if (!queries.length) return h("p.soft", "Its code offers no queries. See ctx.on_query.");
  return queries.map(([name, answer]) =>
    h("div.stack", { key: name }, h("h3", name), code(answer)),
  );
}

function signal(run, slot, memory) {
  const onclick = () => Object.assign(memory, { isSignalling: true });
  return h(
    "section.card",
    { "aria-label": "Signal" },
    h(
      "header.row.spread",
      h("h2", "Signal"),
      !memory.isSignalling && h("button", { onclick }, "Write a signal"),
    ),
    memory.isSignalling && signalForm(run, slot, memory),
    outcomeIn(slot),
    memory.last && answerTo(memory.last),
  );
}

function signalForm({ run_id, capability, key }, slot, memory) {
  const [name, value] = [draft(`${slot} name`), draft(`${slot} value`)];
  async function send() {
    const body = { name: name.text, value: valueIn(value.text) };
    memory.last = null;
    await perform({
      slot,
      verb: `Signal ${body.name}`,
      about: `run ${key ?? run_id}`,
      href: runLink(run_id, capability),
      url: withQuery(path`runs/${run_id}/signals`, { capability, wait: ANSWER_SECONDS }),
      body,
      mayRepeat: true,
      onAnswer: (answer) => Object.assign(memory, { last: { ...answer, name: body.name } }),
    });
  }
  const json = { ...value.attributes, rows: 2, placeholder: "JSON", spellcheck: "false" };
  return h(
    "form.stack",
    field("Signal name", h("input", { ...name.attributes, required: true })),
    field("Signal value", h("textarea.mono", json)),
    h("div.row", actionButton(slot, "Send the signal", send, { submits: true, allowsMany: true })),
  );
}

function valueIn(text) {
  try {
    return text.trim() ? parse(text) : null;
  } catch {
    throw new Error('The value is not JSON. Text needs quotes, as in "hello".');
  }
}

function answerTo({ name, answered, value, hidden, error }) {
  if (!answered) return notice(`No answer to ${name} has come. The signal still reaches the run.`);
  if (error) return problem(`No answer to ${name}: `, error);
  return h("div.stack", h("h3", `Its answer to ${name}`), hidden ? notice(SECRET) : code(value));
}
