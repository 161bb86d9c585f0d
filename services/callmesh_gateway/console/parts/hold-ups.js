// Why a run is not moving, in words that say what to do about it.

import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { link } from "../core/links.js";
import { live } from "../core/live.js";
import { notice, problem } from "./basics.js";
import { counts } from "./lists.js";

const MAX_SHOWN = 3;
const MAX_ERROR_CHARACTERS = 300;

export const capabilities = () => live("capabilities", {}, { seconds: 3 });

/** A gateway that is cut off from Kafka hears from no worker, which says nothing of the workers. */
export const healthOf = ({ status }) =>
  status === "down" && !counts().data?.is_current ? "unknown" : status;

/** Null if it is serving, or if that is not known yet. */
export function whyIdle(name) {
  const { data } = capabilities();
  const found = data?.find((each) => each.name === name);
  if (!found) return data ? `No service offers ${name}.` : null;
  const down = `No worker of ${found.service} is running, so ${name} cannot go on.`;
  return { paused: `${name} is paused.`, down }[healthOf(found)] ?? null;
}

/** For the calls at the tips of an open run's tree. */
export function holdUps(run, tree) {
  if (run.ended_at || run.not_before) return null;
  if (run.status === "pending")
    return notice("No worker has read this request yet. ", whyIdle(run.capability));
  const tips = [...tree.inOrder()]
    .map(([call]) => call)
    .filter((call) => !call.ended && call.children.every((each) => each.ended));
  const reasons = new Map(
    [[whyIdle(run.capability), null], ...tips.map(reasonOf)].filter(([text]) => text),
  );
  return [...reasons]
    .slice(0, MAX_SHOWN)
    .map(([text, more]) => h("div", { key: text }, problem(text, " ", more)));
}

/** A server's error can be a whole web page. The run's timeline has all of it. */
export const gist = ({ message }) =>
  sentence(
    message
      .split(/\n|<(?:!doctype|html)/i)[0]
      .trim()
      .slice(0, MAX_ERROR_CHARACTERS)
      .replace(/:$/, ""),
  );

function reasonOf({ name, status, failure, question, isModel }) {
  const who = isModel ? `The model (${name})` : name;
  if (question) return [];
  if (status === "held") {
    return [
      `${who} has failed, and waits for a redrive: ${gist(failure)}`,
      h("a", { href: link(["letters"]) }, "See the dead letters"),
    ];
  }
  return [
    whyIdle(name) ?? (failure && `${who} is failing, and will be tried again: ${gist(failure)}`),
  ];
}
