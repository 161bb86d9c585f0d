// What a group of dead letters and a single one share: their cause in plain words, and the buttons.

import { perform } from "../core/actions.js";
import { post, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { counted, sentence } from "../core/format.js";
import { problem } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { confirmed } from "../parts/confirm.js";

const MAX_EFFECTS = 3;

export const ADVICE = {
  held: "Their runs wait. Mend the cause, and then redrive. If you discard, the calls fail and the runs go on.",
  rejected:
    "No run was started. Open a letter to correct it: sent again as it is, it fails again, unless the code has changed.",
  failed:
    "The calls have ended. One that a run made cannot be redriven: open it, and retry its run.",
};

const FAILURES = {
  timeout: "timed out",
  unavailable: "found it unavailable",
  crashed: "killed the workers that ran them",
  invalid: "had an input or output that is not valid",
  limit: "went over a limit",
  budget: "ran out of budget",
};

export function causeOf({ capability, state, count, kind, message }) {
  if (state !== "rejected")
    return `${counted(count, "call")} to ${capability} ${FAILURES[kind] ?? "failed"}`;
  const records = `${counted(count, "record")}${capability ? ` for ${capability}` : ""}`;
  const [is, does] = count === 1 ? ["is", "does"] : ["are", "do"];
  if (message.startsWith("the message")) return `${records} ${is} not one of callmesh's messages`;
  if (message.includes("not UTF-8")) return `${records} ${is} not in UTF-8`;
  if (message.includes("Invalid JSON")) return `${records} ${is} not JSON`;
  const what = {
    invalid: `${does} not have the right fields`,
    limit: `${is} too big`,
    undeliverable: "could not be delivered",
  };
  return `${records} ${what[kind] ?? "could not be read"}`;
}

/** Each button counts first, and acts only on what was counted. `choose(verb)` names the letters. */
export function handlers({ slot, title, href }, choose) {
  const press = (verb) => async () => {
    const [url, choice, from] = [`dead-letters/${verb.toLowerCase()}`, choose(verb), location.hash];
    const plan = await post(url, JSON.stringify({ ...choice, dry_run: true }));
    if (location.hash !== from) return;
    const question = plan.count
      ? `${verb} ${counted(plan.count, "dead letter")}?`
      : `There is nothing to ${verb.toLowerCase()}`;
    const yes = plan.count > 0 && `${verb} ${plan.count}`;
    if (!(await confirmed(question, effects(title, plan), yes))) return;
    await perform({
      slot,
      verb,
      about: title,
      href,
      url: withQuery(url, { wait: 0 }),
      body: choice,
    });
  };
  return [
    actionButton(slot, "Redrive", press("Redrive"), { kind: "primary", allowsMany: true }),
    actionButton(slot, "Discard", press("Discard"), { kind: "danger", allowsMany: true }),
  ];
}

function effects(title, { count, refused, effects }) {
  const telling = effects.filter(({ effect }) => !count || !effect.startsWith("nothing"));
  const distinct = [
    ...new Set(telling.map(({ effect }) => effect.replace(/^(refused|nothing): /, ""))),
  ];
  return [
    h("p", title),
    count > 0 && refused > 0 && problem(`${counted(refused, "letter")} would be refused.`),
    h(
      "ul.soft.small",
      distinct.slice(0, MAX_EFFECTS).map((effect) => h("li.prose", sentence(effect))),
      distinct.length > MAX_EFFECTS && h("li", "And so on."),
    ),
  ];
}
