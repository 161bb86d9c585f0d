// A conversation with a capability. The address lists its runs, so a reload loses nothing.

import {
  actionsIn,
  change,
  isAccepted,
  isUnderWay,
  latestIn,
  newKey,
  perform,
} from "../core/actions.js";
import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { amend, link } from "../core/links.js";
import { live } from "../core/live.js";
import { hold } from "../core/screen.js";
import { Stored } from "../core/storage.js";
import { actionButton } from "../parts/buttons.js";
import { outcomeIn, outcomeOf } from "../parts/outcomes.js";
import { turn } from "./chat-turn.js";
import { slotOf, steer } from "./steering.js";

const MAX_TURNS = 50;
const NEAR_THE_END_PIXELS = 40;
const threads = new Stored("threads", 50); // the latest with each capability

export function chat(name, query) {
  const thread = query.thread ?? threads.get(name)?.thread ?? `chat-${newKey()}`;
  const slot = `chat ${name} ${thread}`;
  const accepted = actionsIn(slot).filter(isAccepted);
  const sent = new Map(accepted.map(({ key, body }) => [key, JSON.parse(body).text]));
  const known = query.thread ? query.runs : threads.get(name)?.runs;
  const ids = [...new Set([...(known?.split(",") ?? []), ...sent.keys()])]
    .filter(Boolean)
    .slice(-MAX_TURNS);
  const href = remember(name, { thread, runs: ids.join(",") }, query);
  const sources = ids.map((id) =>
    live(path`runs/${id}`, { capability: name }, { seconds: 1, isFinal: (run) => run.ended_at }),
  );
  const open = sources.map(({ data }) => data).filter((run) => run && !run.ended_at);
  const turns = ids.map((id, number) =>
    h("div.turn", { key: id }, turn(sources[number], sent.get(id))),
  );
  const nextThread = hold(`after ${thread}`, () => `chat-${newKey()}`);
  const afresh = link(["try", name], { view: "chat", thread: nextThread });
  return h(
    "section.card",
    { key: thread },
    log(name, `${thread} ${ids.at(-1)}`, turns),
    // Once the gateway has a message, its turn shows how it stands.
    h("div.unseen", accepted.map(outcomeOf)),
    !isAccepted(latestIn(slot) ?? {}) && outcomeIn(slot),
    composer({ slot, name, thread, href }, open),
    turns.length > 0 && h("p", h("a.small", { href: afresh }, "Begin a new conversation")),
  );
}

function remember(name, conversation, query) {
  const href = link(["try", name], { view: "chat", ...conversation });
  if (query.thread !== conversation.thread || (query.runs ?? "") !== conversation.runs) amend(href);
  if (JSON.stringify(threads.get(name)) !== JSON.stringify(conversation))
    threads.set(name, conversation);
  return href;
}

/** It follows its text, unless the reader has scrolled back since the latest message. */
function log(name, latest, turns) {
  const place = hold(`place since ${latest}`, () => ({ top: 0, isFollowing: true }));
  function ondraw(element) {
    const isAtTheEnd =
      element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_THE_END_PIXELS;
    place.isFollowing = isAtTheEnd || (place.isFollowing && element.scrollTop >= place.top);
    if (place.isFollowing) element.scrollTop = element.scrollHeight;
    place.top = element.scrollTop;
  }
  const hint = `Say something to ${name}. What its sub-agents think and say appears as they work.`;
  return h(
    "div.conversation",
    { role: "log", "aria-label": "Conversation", tabindex: 0, ondraw },
    turns.length ? turns : h("p.soft", hint),
  );
}

function composer({ slot, name, thread, href }, open) {
  const message = draft(slot);
  forgetOnceSent(message, latestIn(slot));
  const say = () =>
    perform({
      slot,
      verb: "Send",
      mayRepeat: true,
      about: `a message to ${name}`,
      href,
      url: path`capabilities/${name}/messages`,
      body: { text: message.text, thread },
    });
  const stoppable = open.filter(
    (run) => !run.cancelling && !isUnderWay(latestIn(slotOf(run, "Cancel")) ?? {}),
  );
  const stop = () => Promise.all(stoppable.map((run) => steer(run, "Cancel")));
  return h(
    "form.row.composer",
    h("input", {
      ...message.attributes,
      value: message.text,
      "aria-label": "Message",
      placeholder: "Message",
      required: true,
      autocomplete: "off",
      onmount: (box) => box.focus(),
    }),
    actionButton(slot, "Send", say, { kind: "primary", submits: true, allowsMany: true }),
    open.length > 0 &&
      actionButton(`stop ${slot}`, "Stop", stop, { kind: "danger", isOff: !stoppable.length }),
  );
}

/** The box is emptied only when the gateway has the message, and only of that message. */
function forgetOnceSent(message, action) {
  if (!action || !isAccepted(action) || action.hasLeftBox) return;
  message.removeStart(JSON.parse(action.body).text);
  change(action.key, { hasLeftBox: true });
}
