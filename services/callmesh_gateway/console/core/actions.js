// Sends every action, and finds out what became of it.
//
// An action has a key, and a try that may have been lost is sent again with the same key, so the
// mesh acts once. Its state comes from the gateway's record, and never from having asked:
//
//   sending      the gateway has not answered yet
//   unconfirmed  no answer came, and the gateway has shown no record of it
//   pending      it is in Kafka, and no worker has read it
//   done         a worker has taken it
//   refused      the gateway or a worker has turned it down, and `reason` says why
//   unknown      it was recorded, and the mesh has given no word of it
//
// Actions are followed whichever page is open, and across a reload.

import { get, post, session, withQuery } from "./api.js";
import { hasChangedSince, snapshot } from "./drafts.js";
import { now } from "./format.js";
import { refreshAll } from "./live.js";
import { redraw, sleep } from "./screen.js";
import { Stored } from "./storage.js";

const MAX_ACTIONS = 100;
const actions = new Stored("actions", MAX_ACTIONS);

export const isSettled = ({ state }) => state === "done" || state === "refused";
export const isUnderWay = ({ state }) => state === "sending" || state === "pending";
/** Whether the gateway is known to have it. */
export const isAccepted = ({ state }) => state === "pending" || state === "done";

export const allActions = () => [...actions.values()];
export const actionsIn = (slot) => allActions().filter((action) => action.slot === slot);
export const latestIn = (slot) => actionsIn(slot).at(-1);

/**
 * `slot` names what is acted on, and holds one action at a time. `about` and `href` say what that
 * is, for when its page is no longer open, and `note` what its being done means. The same request
 * as one that is pending is another try at it, unless it `mayRepeat`, as a line of chat may.
 * `onAnswer` is given the gateway's answer, which is not stored. Resolves once the gateway has
 * answered, or has not.
 */
export async function perform({ slot, url, body = {}, mayRepeat, ...words }) {
  const request = { url, body: JSON.stringify(body) };
  const isSame = (earlier) => earlier.url === request.url && earlier.body === request.body;
  const isOpen = ({ state }) => state === "unconfirmed" || (state === "pending" && !mayRepeat);
  const key = actionsIn(slot).find((each) => isSame(each) && isOpen(each))?.key ?? newKey();
  return send({ key, slot, ...words, ...request, typed: snapshot() });
}

/** Only while it is still what the person wants: nothing has been typed or chosen since. */
export const maySendAgain = (action) =>
  action.state === "unconfirmed" &&
  latestIn(action.slot) === action &&
  !hasChangedSince(action.typed);

export async function send(action) {
  if (actions.get(action.key)?.state === "sending") return actions.get(action.key);
  actions.set(action.key, { ...action, state: "sending", reason: null, at: now(), isSeen: false });
  redraw();
  try {
    const answer = await post(action.url, action.body, action.key);
    action.onAnswer?.(answer);
    const refusal = refusalIn(answer);
    change(
      action.key,
      refusal
        ? { state: "refused", reason: refusal }
        : { state: "pending", note: noteIn(answer) || action.note },
    );
  } catch (error) {
    // A gateway that fails, or a proxy in front of it, may have passed the action on first.
    const state = error.status < 500 && error.status !== 408 ? "refused" : "unconfirmed";
    change(action.key, { state, reason: error.message });
  }
  watch(action.key);
  return actions.get(action.key);
}

export function change(key, changes) {
  const action = actions.get(key);
  if (!action) return;
  const isNews = changes.state && changes.state !== action.state;
  Object.assign(action, isNews && { at: now(), isSeen: false, shownAt: null }, changes);
  actions.save();
  if (isNews) refreshAll();
  redraw();
}

export const newKey = () =>
  [...crypto.getRandomValues(new Uint8Array(12))]
    .map((byte) => byte.toString(16).padStart(2, "0"))
    .join("");

/** A request about dead letters succeeds even if it could handle none of them. */
function refusalIn({ action, effects }) {
  if (action !== null) return null;
  return effects[0]?.effect.replace(/^(refused|nothing): /, "") ?? "someone else has handled them";
}

const noteIn = ({ refused }) =>
  refused > 0 && `${refused} of them could not be, and stay in the list.`;

const watched = new Set();

async function watch(key) {
  if (watched.has(key)) return;
  watched.add(key);
  for (
    let pause = 0.1;
    actions.has(key) && !isSettled(actions.get(key));
    pause = Math.min(pause * 1.5, 3)
  ) {
    await sleep(pause);
    if (session.me && !document.hidden) await check(key);
  }
  watched.delete(key);
}

async function check(key) {
  const [record] = await get(withQuery("audit", { key, limit: 1 })).catch(() => []);
  const known = actions.get(key);
  const isAwaited = known && known.state !== "sending" && !isSettled(known);
  if (record && isAwaited && record.state !== known.state)
    change(key, { state: record.state, reason: record.reason });
}

for (const action of allActions()) {
  if (action.state === "sending")
    change(action.key, { state: "unconfirmed", reason: "The page was reloaded." });
  watch(action.key);
}
