// Asks before an action that reaches far.

import { h } from "../core/dom.js";
import { redraw } from "../core/screen.js";
import { hasSettled } from "./buttons.js";

let question = null;

/** Resolves to whether the person chose `yes`. Without that, there is nothing to choose. */
export function confirmed(title, words, yes) {
  decide(false);
  redraw();
  return new Promise((resolve) => {
    question = { title, words, yes, resolve };
  });
}

export function decide(isYes) {
  question?.resolve(isYes);
  question = null;
}

export function confirmation() {
  if (!question) return null;
  const { title, words, yes } = question;
  const isSteady = hasSettled(`dialog ${title}`);
  const close = (event, answer) => event.target.closest("dialog").close(answer);
  return h(
    "dialog",
    {
      key: title,
      "aria-label": title,
      onmount: (dialog) => dialog.showModal(),
      onclose: (event) => decide(event.target.returnValue === "yes"),
    },
    h(
      "div.stack",
      h("h2", title),
      words,
      h(
        "div.row",
        h("button", { onclick: (event) => close(event, "") }, yes ? "Not now" : "Close"),
        yes &&
          h(
            "button.primary",
            {
              "aria-disabled": !isSteady && "true",
              onclick: (event) => isSteady && close(event, "yes"),
            },
            yes,
          ),
      ),
    ),
  );
}
