// The open questions, beside the one that is being read. That one changes only when the person
// moves on, and never because it was answered or the list was read again.

import { isAccepted, latestIn } from "../core/actions.js";
import { h } from "../core/dom.js";
import { ago, count, counted } from "../core/format.js";
import { amend, go, link } from "../core/links.js";
import { live } from "../core/live.js";
import { badge, heading, select } from "../parts/basics.js";
import { choices, nothing, pages, whenRead } from "../parts/lists.js";
import { answerSlot } from "./answer.js";
import { question } from "./question.js";

const PAGE = 100;
const PRESSING = ["high", "urgent"];
const hasRoomForBoth = matchMedia("(min-width: 821px)");

export function inbox({ id, query }) {
  const filter = {
    queue: query.queue,
    offset: Math.max(Number.parseInt(query.offset, 10), 0) || null,
  };
  const source = live("inbox", { ...filter, limit: PAGE });
  const { questions = [], queues = {} } = source.data ?? {};
  const chosen = id || openFirst(questions, filter);
  const names = new Set([...Object.keys(queues), filter.queue].filter(Boolean));
  const chooser = select(
    "Queue",
    [
      ["", "Every queue"],
      ...[...names].map((name) => [name, `${name} (${count(queues[name] ?? 0)})`]),
    ],
    filter.queue,
    (queue) => go(link(["inbox"], { queue })),
  );
  return [
    heading("Inbox", chooser),
    // The question comes first, so that Tab need not pass the whole list to reach it.
    h(
      chosen ? "div.with-list" : "div",
      chosen && question(chosen, (current) => neighbours(current, source.data, filter)),
      h(
        "div.stack.list",
        whenRead(source, (found) => list(found, chosen, filter)),
      ),
    ),
  ];
}

const isUnanswered = ({ id, pending }) =>
  !pending.length && !isAccepted(latestIn(answerSlot(id)) ?? {});

function openFirst(questions, filter) {
  const first = hasRoomForBoth.matches && questions.find(isUnanswered);
  if (first) amend(link(["inbox", first.id], filter));
  return first?.id;
}

const totalIn = (queues, queue) =>
  queue ? (queues[queue] ?? 0) : Object.values(queues).reduce((sum, n) => sum + n, 0);

function list({ questions, queues }, chosen, filter) {
  const [total, offset] = [totalIn(queues, filter.queue), filter.offset ?? 0];
  if (!questions.length) return noQuestions(queues, filter);
  const items = questions.map((each) => ({
    key: each.id,
    href: link(["inbox", each.id], filter),
    isChosen: each.id === chosen,
    lines: [
      h("span.clip", each.title ?? each.text),
      h(
        "span.soft.small.clip",
        !isUnanswered(each) && [badge(each.pending.length ? "pending" : "answered"), " "],
        PRESSING.includes(each.priority) && [badge(each.priority), " "],
        [each.customer ?? each.queue, ago(each.asked_at)].join(" · "),
      ),
    ],
  }));
  const end = offset + questions.length;
  return [
    h(
      "p.soft.small",
      total > questions.length
        ? `${count(offset + 1)} to ${count(end)} of ${count(total)}, oldest first`
        : `${counted(total, "question")}, oldest first`,
    ),
    h("div.card.flush.choices", { ondraw: keepChosenInView }, choices(items)),
    pages({
      "Older questions":
        offset > 0 && link(["inbox"], { ...filter, offset: Math.max(offset - PAGE, 0) || null }),
      "Newer questions": end < total && link(["inbox"], { ...filter, offset: end }),
    }),
  ];
}

function keepChosenInView(list) {
  const item = list.querySelector("[aria-current]");
  if (!item || list.dataset.shown === item.hash) return;
  list.dataset.shown = item.hash;
  const [top, bottom] = [item.offsetTop, item.offsetTop + item.offsetHeight - list.clientHeight];
  list.scrollTop = Math.min(Math.max(list.scrollTop, bottom), top);
}

function noQuestions(queues, { queue }) {
  const [here, everywhere] = [totalIn(queues, queue), totalIn(queues)];
  const waiting = (n, href) =>
    h("a", { href }, `${counted(n, "question")} ${n === 1 ? "is" : "are"} waiting`);
  if (here)
    return nothing(
      "This page is empty",
      waiting(here, link(["inbox"], { queue })),
      " on earlier pages.",
    );
  if (everywhere)
    return nothing(
      `Queue ${queue} is empty`,
      waiting(everywhere, link(["inbox"])),
      " in other queues.",
    );
  return nothing(
    "Nothing is waiting for you",
    "Escalated tickets, approvals and questions from runs appear here.",
  );
}

/** Addresses around a question, which may have left the list. */
function neighbours(current, { questions = [], queues = {} } = {}, filter) {
  const others = questions.filter((each) => each.id !== current.id && isUnanswered(each));
  const isBefore = (each) =>
    each.asked_at < current.asked_at ||
    (each.asked_at === current.asked_at && each.id < current.id);
  const [before, after] = [others.filter(isBefore), others.filter((each) => !isBefore(each))];
  const to = (each) => each && link(["inbox", each.id], filter);
  const end = (filter.offset ?? 0) + questions.length;
  const nextPage =
    end < totalIn(queues, filter.queue) && link(["inbox"], { ...filter, offset: end });
  return {
    all: link(["inbox"], filter),
    previous: to(before.at(-1)),
    next: to(after[0]) || nextPage || to(before[0]),
  };
}
