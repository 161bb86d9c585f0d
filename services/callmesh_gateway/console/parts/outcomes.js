// Says how actions stand: beside their buttons, or else in a tray that every page has.

import { allActions, change, isSettled, latestIn, maySendAgain, send } from "../core/actions.js";
import { h } from "../core/dom.js";
import { ago, counted, now, sentence } from "../core/format.js";
import { live } from "../core/live.js";
import { badge, notice, toneOf } from "./basics.js";
import { actionButton, pressProblem } from "./buttons.js";

const READING_SECONDS = { done: 5, refused: 3 };
const NEWS_SECONDS = 0.3;
const MAX_PENDING_LISTED = 2;
const WORDS = {
  sending: () => "Sending…",
  unconfirmed: (action) =>
    maySendAgain(action)
      ? `${sentence(action.reason)} This may not have been sent. Sending it again is safe: it counts once.`
      : "This earlier try may or may not have been sent. It lacks whatever you have changed since.",
  pending: () => "No worker has read this yet. It waits in Kafka, even if you leave.",
  done: ({ note }) => note || "",
  refused: ({ reason }) => sentence(reason),
  unknown: ({ reason }) => `${sentence(reason)} Look whether it has happened.`,
};

const shown = new Set(); // the keys that the page has shown in this drawing

/** The latest action in a slot, or why its last press came to nothing. */
export function outcomeIn(slot) {
  const action = latestIn(slot);
  return pressProblem(slot) || (action && outcomeOf(action));
}

export function outcomeOf(action) {
  shown.add(action.key);
  action.wasShownDone ||= action.state === "done" && !document.hidden;
  noteShown(action);
  return !(action.isSeen && action.state === "done") && line(action, action.verb);
}

/** Draw it after the page. A refusal stays until it has been read there, or is dismissed. */
export function tray() {
  const rest = allActions().filter(
    (each) => !each.isSeen && !each.wasShownDone && !shown.has(each.key),
  );
  shown.clear();
  for (const action of rest) if (action.state === "done") noteShown(action);
  const pending = rest.filter(({ state }) => state === "pending");
  const areMany = pending.length > MAX_PENDING_LISTED;
  const summary = `${counted(pending.length, "action")} of yours wait for a worker.`;
  return h(
    "section.tray",
    { "aria-label": "Your actions" },
    rest.filter((action) => !areMany || action.state !== "pending").map(trayItem),
    areMany && h("div.outcome.busy", badge("pending"), h("a", { href: "#/activity" }, summary)),
  );
}

function trayItem(action) {
  const { key, verb, about, href } = action;
  const onclick = () => change(key, { isSeen: true });
  const dismiss = h("button.quiet", { "aria-label": `Dismiss: ${about}`, onclick }, "Dismiss");
  return line(action, [`${verb}: `, h("a", { href }, about)], dismiss);
}

/** What anyone has asked, and no worker has read. `filter` is the API's. */
export const pendingActions = (filter) =>
  (live("audit", { ...filter, limit: 20 }).data ?? []).filter(({ state }) => state === "pending");

/** Those of other people and other windows. */
export function pendingElsewhere(filter) {
  const ours = new Set(allActions().map(({ key }) => key));
  return pendingActions(filter).filter(({ key }) => !ours.has(key));
}

export const pendingNotices = (records, what) =>
  records.map((each) => {
    const words = ` ${each.by} asked to ${what(each)} ${ago(each.at)}. No worker has read that yet.`;
    return h("div", { key: each.id }, notice(badge("pending"), words));
  });

function line(action, title, ...more) {
  const when = now() - action.at > 60 && h("span.soft", ` (${ago(action.at)})`);
  return h(
    `div.outcome.${toneOf(action.state)}`,
    {
      key: action.key,
      role: action.state === "refused" ? "alert" : "status",
      "data-state": action.state,
      // The buttons may be at the very edge of the screen.
      ondraw: (element) => now() - action.at < NEWS_SECONDS && reveal(element),
    },
    badge(action.state),
    h("p", h("strong", title), " ", WORDS[action.state](action), when),
    maySendAgain(action) && actionButton(`again ${action.key}`, "Send again", () => send(action)),
    more,
  );
}

function reveal(element) {
  if (!element.closest(".tray, .unseen")) element.scrollIntoView({ block: "nearest" });
}

function noteShown(action) {
  if (!isSettled(action) || action.isSeen || document.hidden) return;
  action.shownAt ??= now();
  if (now() - action.shownAt > READING_SECONDS[action.state]) change(action.key, { isSeen: true });
}
