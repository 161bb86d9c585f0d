// The boxes for what a call may have besides its input.

import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { field, options } from "./basics.js";

const PRIORITIES = ["low", "normal", "high", "urgent"];

/** `read()` gives undefined while it is empty, so that JSON leaves it out. */
export function box(owner, title, attributes = {}, help = null) {
  const typed = draft(`${owner} / ${title}`);
  const read = () =>
    typed.text === "" ? undefined : attributes.type === "number" ? Number(typed.text) : typed.text;
  return { element: field(title, h("input", { ...typed.attributes, ...attributes }), help), read };
}

/** The first choice is the default, and its value is "". */
export function choice(owner, title, choices) {
  const typed = draft(`${owner} / ${title}`);
  return {
    element: field(title, h("select", typed.attributes, options(choices))),
    read: () => typed.text || undefined,
  };
}

export const secondsBox = (owner, title) =>
  box(owner, title, { type: "number", min: 0, step: "any" });

export const priorityChoice = (owner) =>
  choice(owner, "Call priority", [["", "Default"], ...PRIORITIES.map((each) => [each, each])]);

/** A call's priority, and when it begins. */
export function termsFor(owner) {
  const [priority, delay, at] = [
    priorityChoice(owner),
    secondsBox(owner, "Begin after (seconds)"),
    box(owner, "Or begin at (your time)", { type: "datetime-local" }),
  ];
  function read() {
    if (delay.read() !== undefined && at.read())
      throw new Error("Give either a delay or a time, and not both.");
    const time = at.read() && new Date(at.read()).toISOString();
    return { priority: priority.read(), delay: delay.read(), at: time };
  }
  return { element: h("div.boxes", priority.element, delay.element, at.element), read };
}
