// Small pieces that most views have.

import { h } from "../core/dom.js";
import { readable } from "../core/json.js";

const TONES = {
  good: ["completed", "done", "serving", "answered", "accepted", "active"],
  busy: ["running", "queued", "pending", "sending", "open"],
  wait: [
    "waiting",
    "held",
    "paused",
    "retrying",
    "deferred",
    "escalated",
    "undoing",
    "undone",
    "cancelling",
    "unconfirmed",
    "unknown",
    "high",
  ],
  bad: ["failed", "parked", "down", "rejected", "refused", "breaker open", "urgent"],
};

export const toneOf = (status) =>
  Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "calm";

export const badge = (status) => h(`span.badge.${toneOf(status)}`, status);

export const statusOf = (run) => (run.cancelling ? "cancelling" : run.status);

export const card = (title, ...children) => h("section.card", h("h2", title), children);

export const code = (value) => h("pre", { tabindex: 0 }, readable(value));

export const empty = (title, ...advice) => h("div.card.empty", h("h2", title), h("p.soft", advice));

export const problem = (...words) => h("p.problem", { role: "alert" }, words);

export const notice = (...words) => h("p.notice", { role: "status" }, words);

export const heading = (title, ...controls) =>
  h("header.row.spread", h("h1", title), h("div.row", controls));

export const field = (name, control, help) =>
  h("div.field", h("label", name, control), help && h("p.soft.small", help));

export const facts = (entries) =>
  h(
    "dl",
    Object.entries(entries).map(
      ([name, value]) => value && h("div", { key: name }, h("dt", name), h("dd", [value])),
    ),
  );

export const options = (choices) =>
  choices.map(([value, text]) => h("option", { key: value, value }, text));

export const select = (name, choices, value, onchange) =>
  h(
    "select",
    { "aria-label": name, value: value ?? "", onchange: (event) => onchange(event.target.value) },
    options(choices),
  );
