import { isAccepted, perform } from "../core/actions.js";
import { get, path, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { go, link } from "../core/links.js";
import { once } from "../core/live.js";
import { hold } from "../core/screen.js";
import { field, heading, select } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { box, choice, priorityChoice, secondsBox } from "../parts/call-terms.js";
import { confirmed } from "../parts/confirm.js";
import { formFor } from "../parts/form.js";
import { capabilities } from "../parts/hold-ups.js";
import { nothing, whenRead } from "../parts/lists.js";
import { outcomeIn } from "../parts/outcomes.js";

const SLOT = "add schedule";

export function newSchedule(chosen) {
  return [
    heading("Add a schedule", h("a", { href: link(["schedules"]) }, "All schedules")),
    whenRead(capabilities(), (all) => {
      if (!all.length)
        return nothing(
          "There is nothing to call yet",
          "Start a worker, and its capabilities appear here.",
        );
      // Chosen once, so that a service which starts later cannot swap the form for another.
      const name = chosen || hold("capability to schedule", () => all[0].name);
      const chooser = select(
        "Capability",
        all.map((each) => [each.name, each.name]),
        name,
        (capability) => go(link(["schedules"], { view: "add", capability })),
      );
      return [field("Capability", chooser), whenRead(once(path`capabilities/${name}`), form)];
    }),
  ];
}

function form({ name: capability, input_schema }) {
  const input = formFor(`${SLOT} ${capability}`, input_schema, "input");
  const parts = {
    name: box(SLOT, "Schedule name", { required: true }),
    every: secondsBox(SLOT, "Every (seconds)"),
    cron: box(SLOT, "Or by cron", { placeholder: "0 9 * * MON-FRI" }),
    timezone: box(SLOT, "Time zone, for cron", { placeholder: "UTC" }),
    overlap: choice(SLOT, "While the last call is open", [
      ["", "Start another"],
      ["skip", "Skip the tick"],
      ["wait", "Wait for it"],
    ]),
    missed: choice(SLOT, "Missed ticks", [
      ["", "One call for them all"],
      ["all", "A call for each"],
      ["skip", "No call"],
    ]),
    priority: priorityChoice(SLOT),
    timeout: secondsBox(SLOT, "Timeout (seconds)"),
  };
  async function add() {
    const from = location.hash;
    const given = Object.entries(parts).map(([key, part]) => [key, part.read()]);
    const body = { ...Object.fromEntries(given), capability, input: input.read() };
    if (!(await mayReplace(body.name))) return;
    const href = link(["schedules", body.name]);
    const about = `schedule ${body.name}`;
    const url = "schedules?wait=2";
    const action = await perform({ slot: SLOT, verb: "Add", about, href, url, body });
    if (isAccepted(action) && location.hash === from) go(link(["schedules"]));
  }
  return h(
    "form.card",
    { key: capability },
    h(
      "div.boxes",
      Object.values(parts).map((part) => part.element),
    ),
    h("h2", "The input of each call"),
    input.element,
    outcomeIn(SLOT),
    h(
      "div.row",
      actionButton(SLOT, "Add", add, { kind: "primary", submits: true, allowsMany: true }),
    ),
  );
}

async function mayReplace(name) {
  const [earlier] = await get(withQuery("schedules", { name }));
  if (!earlier || earlier.declared) return true; // the gateway says why it refuses a declared one
  const words = h("p", `It now calls ${earlier.capability}: ${earlier.timetable}.`);
  return confirmed(`Replace schedule ${name}?`, words, "Replace it");
}
