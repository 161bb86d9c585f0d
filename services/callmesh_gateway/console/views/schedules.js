import { perform } from "../core/actions.js";
import { path, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, count, dateAndTime, duration, fromNow, sentence } from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { badge, card, code, facts, heading, notice } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { confirmed } from "../parts/confirm.js";
import { whyIdle } from "../parts/hold-ups.js";
import { nothing, pages, table, whenRead } from "../parts/lists.js";
import { outcomeIn } from "../parts/outcomes.js";
import { newSchedule } from "./new-schedule.js";

const PAGE = 100;
const OVERLAP = { allow: "Another starts", skip: "The tick is skipped", wait: "The tick waits" };
const MISSED = { once: "One call for them all", all: "A call for each", skip: "No call" };

export function schedules({ id, query }) {
  if (id) return one(id);
  if (query.view === "add") return newSchedule(query.capability);
  const add = h("a.button", { href: link(["schedules"], { view: "add" }) }, "Add a schedule");
  return [
    heading("Schedules", add),
    whenRead(live("schedules"), (all) => {
      if (!all.length)
        return nothing(
          "There are no schedules",
          "A schedule calls a capability on a timetable. Add one here, or declare it in a service's code.",
        );
      const from = Math.min(Math.max(Number(query.from) || 0, 0), all.length - 1);
      const [rows, rest] = [all.slice(from, from + PAGE), all.length - from - PAGE];
      return [
        table("Schedules", rows, ({ name, service }) => `${service} ${name}`, COLUMNS),
        pages({
          Previous: from > 0 && link(["schedules"], { from: Math.max(from - PAGE, 0) }),
          [`Next (${count(rest)} more)`]: rest > 0 && link(["schedules"], { from: from + PAGE }),
        }),
      ];
    }),
  ];
}

const COLUMNS = {
  Schedule: (each) =>
    h(
      "div.wraps.schedule",
      h("a", { href: link(["schedules", each.name]) }, each.name),
      h("p.soft.small", `calls ${each.capability}`, each.declared && ", declared in code"),
      remarks(each).map((text) => h("p.soft.small", text)),
    ),
  Timetable: ({ timetable }) => timetable,
  Status: ({ status, pending }) => [badge(status), pending.length > 0 && [" ", badge("pending")]],
  "Next tick": ({ next_at }) =>
    next_at && h("span", { title: dateAndTime(next_at) }, nextTick(next_at)),
  "Last call": lastCall,
  Actions: (each) => h("div.row.compact", buttons(each)),
};

/** Two services may each declare a schedule with that name. */
function one(name) {
  return [
    heading(name, h("a", { href: link(["schedules"]) }, "All schedules")),
    whenRead(live("schedules", { name }), (found) =>
      found.length
        ? found.map((each) => h("div.stack", { key: each.service }, details(each)))
        : nothing("There is no such schedule", "It may have been removed."),
    ),
  ];
}

function details(each) {
  const { capability, service, next_at, timeout } = each;
  return [
    h("div.row", badge(each.status), buttons(each)),
    outcomeIn(slotOf(each)),
    remarks(each).map((text) => notice(text)),
    facts({
      Capability: h("a", { href: link(["runs"], { capability }) }, capability),
      Service: service + (each.declared ? ", which declares it in code" : ""),
      Timetable: each.timetable,
      "Next tick": next_at && `${dateAndTime(next_at)}, ${nextTick(next_at)}`,
      "Last call": lastCall(each),
      "While the last call is open": OVERLAP[each.overlap],
      "Missed ticks": MISSED[each.missed],
      Priority: each.priority,
      Timeout: timeout && duration(timeout),
      Calls: h("a", { href: link(["runs"], { search: `${each.name}@` }) }, "Its runs"),
    }),
    card("Input", code(each.input)),
  ];
}

const nextTick = (at) => fromNow(at, "due ");

function lastCall({ last_call, last_at, last_status, capability }) {
  const href = last_call && runLink(last_call, capability);
  return href && [h("a", { href }, ago(last_at)), " ", badge(last_status)];
}

const remarks = ({ capability, note, pending, status }) =>
  [
    pending.length > 0 && `No worker has read this yet: ${[...new Set(pending)].join(", ")}.`,
    status === "waiting" && "Its next tick waits for its last call to end.",
    whyIdle(capability),
    note && sentence(note),
  ].filter(Boolean);

const slotOf = ({ service, name }) => `schedule ${service} ${name}`;

function buttons(schedule) {
  const { name, service, status, declared } = schedule;
  const slot = slotOf(schedule);
  const send = (verb, action) =>
    perform({
      slot,
      verb,
      about: `schedule ${name}`,
      href: link(["schedules", name]),
      url: withQuery(path`schedules/${name}/${action}`, { service, wait: 0 }),
    });
  async function remove() {
    const words = h("p", "It starts no more calls. Those that it has started go on.");
    if (await confirmed(`Remove schedule ${name}?`, words, "Remove it"))
      await send("Remove", "remove");
  }
  const button = (text, press, kind) =>
    actionButton(slot, text, press, { kind, label: `${text}: ${name}` });
  const toggle = status === "paused" ? "Resume" : "Pause";
  return [
    button(toggle, () => send(toggle, toggle.toLowerCase())),
    button("Run now", () => send("Run now", "run")),
    !declared && button("Remove", remove, "danger"),
  ];
}
