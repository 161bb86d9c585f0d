// Buttons that change something. A press counts only if it can have been meant for this button:
// it is not the second half of a double click, and the button has been there long enough to be seen.

import { isUnderWay, latestIn } from "../core/actions.js";
import { session } from "../core/api.js";
import { h } from "../core/dom.js";
import { now } from "../core/format.js";
import { hold, redraw } from "../core/screen.js";
import { problem } from "./basics.js";

const SETTLING_MILLISECONDS = 500;
const REREADING_SECONDS = 1;
const presses = new Set(); // the slots whose press is still being prepared, confirmed or sent

/** Whatever the first click has put under the pointer, the second must not reach it. */
export function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("a, button")) return;
  event.preventDefault();
  event.stopPropagation();
}

/** False for a moment after something called `name` first appears. */
export function hasSettled(name) {
  return hold(`settling ${name}`, () => {
    const state = { isOver: false };
    setTimeout(() => {
      state.isOver = true;
      redraw();
    }, SETTLING_MILLISECONDS);
    return state;
  }).isOver;
}

/**
 * Calls `press`, which may ask for confirmation, and should then `perform` an action in `slot`.
 * While that is under way, no button of the slot works, unless it `allowsMany`. If `press` throws,
 * nothing was sent, and `pressProblem` shows why. A button that `submits` checks its form first.
 */
export function actionButton(
  slot,
  text,
  press,
  { kind = "", label, name = text, shortcut, submits, isOff, allowsMany } = {},
) {
  const [failure, isSteady] = [failureIn(slot), hasSettled(`${slot} ${name}`)];
  const isBusy = () => presses.has(slot) || isOff || (!allowsMany && isOccupied(slot));
  async function onclick(event) {
    event.preventDefault();
    if (!isSteady || isBusy() || (submits && !event.currentTarget.form.reportValidity())) return;
    presses.add(slot);
    failure.message = null;
    try {
      await press();
    } catch (error) {
      failure.message = error.message;
    }
    presses.delete(slot);
    redraw();
  }
  const mayAct = session.me.role === "operator";
  const attributes = {
    key: `${slot} ${name}`,
    type: submits ? "submit" : "button",
    onclick,
    disabled: !mayAct,
    title: !mayAct && "Your token is read-only",
    // Not `disabled`, which would throw the keyboard's focus out.
    "aria-disabled": (!isSteady || isBusy()) && "true",
    "aria-label": label,
    "aria-keyshortcuts": shortcut,
  };
  return h(`button.${kind}.${isBusy() ? "off" : ""}`, attributes, text);
}

/** Just after an action is done, the page may still offer it, until that has been read again. */
function isOccupied(slot) {
  const action = latestIn(slot) ?? {};
  return isUnderWay(action) || (action.state === "done" && now() - action.at < REREADING_SECONDS);
}

export function pressProblem(slot) {
  const { message } = failureIn(slot);
  return message && problem(`Nothing was sent. ${message}`);
}

const failureIn = (slot) => hold(`failure ${slot}`, () => ({ message: null }));
