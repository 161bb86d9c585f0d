import { isAccepted, latestIn, perform } from "../core/actions.js";
import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago } from "../core/format.js";
import { go, link, runLink } from "../core/links.js";
import { once } from "../core/live.js";
import { hold } from "../core/screen.js";
import { heading, notice, select } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { termsFor } from "../parts/call-terms.js";
import { formFor } from "../parts/form.js";
import { capabilities, whyIdle } from "../parts/hold-ups.js";
import { nothing, whenRead } from "../parts/lists.js";
import { outcomeIn } from "../parts/outcomes.js";
import { chat } from "./chat.js";

export function tryIt({ id, query }) {
  return whenRead(capabilities(), (all) => {
    if (!all.length)
      return [
        heading("Try it"),
        nothing(
          "There is nothing to call yet",
          "Start a worker, and its capabilities appear here.",
        ),
      ];
    // Chosen once, so that a service which starts later cannot swap the form for another.
    const name = id || hold("capability to try", () => entryPoint(all).name);
    const open = (to, view) => go(link(["try", to], { view }));
    const tab = (text, view) =>
      h(
        "button",
        { "aria-pressed": String(query.view === view), onclick: () => open(name, view) },
        text,
      );
    const chooser = select(
      "Capability",
      all.map((each) => [each.name, each.name]),
      name,
      (to) => open(to, query.view),
    );
    const idle = whyIdle(name);
    return [
      heading("Try it", chooser, tab("Form"), tab("Chat", "chat")),
      whenRead(once(path`capabilities/${name}`), (capability) =>
        h(
          "div.stack",
          { key: name },
          h("p.soft", capability.description),
          idle && notice(idle, " A call will wait for it."),
          query.view === "chat" ? chat(name, query) : form(capability),
        ),
      ),
    ];
  });
}

/** A workflow that reads a topic or keeps conversations is likely to be the one that leads. */
function entryPoint(all) {
  const workflows = all.filter(({ kind }) => kind === "workflow");
  return (
    workflows.find((each) => each.input_topic) ??
    workflows.find((each) => each.keyed) ??
    workflows.at(-1) ??
    all[0]
  );
}

function form({ name, input_schema }) {
  const [slot, href] = [`start ${name}`, link(["try", name])];
  const fields = formFor(slot, input_schema, "input");
  const terms = termsFor(slot);
  async function start() {
    const from = location.hash;
    const action = await perform({
      slot,
      verb: "Start",
      about: name,
      href,
      url: path`capabilities/${name}/runs`,
      body: { input: fields.read(), ...terms.read() },
    });
    if (isAccepted(action) && location.hash === from) go(runLink(action.key, name));
  }
  const last = latestIn(slot);
  const text = last?.state === "done" ? "Start another run" : "Start";
  return h(
    "form.card",
    fields.element,
    terms.element,
    outcomeIn(slot),
    h(
      "div.row",
      actionButton(slot, text, start, { kind: "primary", submits: true, allowsMany: true }),
      last &&
        isAccepted(last) &&
        h("a", { href: runLink(last.key, name) }, `See the run that you started ${ago(last.at)}`),
    ),
  );
}
