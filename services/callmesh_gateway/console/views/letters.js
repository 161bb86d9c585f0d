import { h } from "../core/dom.js";
import { ago, counted } from "../core/format.js";
import { link } from "../core/links.js";
import { live } from "../core/live.js";
import { hold } from "../core/screen.js";
import { badge, heading } from "../parts/basics.js";
import { choices, nothing, whenRead } from "../parts/lists.js";
import { outcomeIn, pendingElsewhere, pendingNotices } from "../parts/outcomes.js";
import { ADVICE, causeOf, handlers } from "./letter-actions.js";

const MAX_MEMBERS = 50;

export function letters() {
  const others = ["redrive", "discard"].flatMap((action) => pendingElsewhere({ action }));
  return [
    heading("Dead letters"),
    pendingNotices(
      others,
      ({ action, subject }) => `${action} ${subject.includes(" ") ? subject : "a dead letter"}`,
    ),
    whenRead(live("dead-letters/groups", {}, { seconds: 3 }), (groups) =>
      groups.length
        ? groups.map(group)
        : nothing(
            "No dead letters",
            "A record that is not valid, or a call that fails for good, would appear here.",
          ),
    ),
  ];
}

function group({ capability, state, cause, count, message, errors_differ, oldest, newest }) {
  const name = JSON.stringify([capability, state, cause]);
  const slot = `letters ${name}`;
  const title = causeOf({ capability, state, count, kind: cause.split(":")[0], message });
  const choice = () => ({ group: { capability, state, cause }, until: newest });
  const members = hold(`members ${name}`, () => ({ areShown: false }));
  return h(
    "section.card",
    { key: name },
    h(
      "header.row.spread",
      h("div.row", h("h2", title), badge(state), h("span.soft.small", `first ${ago(oldest)}`)),
      h("div.row", handlers({ slot, title, href: "#/letters" }, choice)),
    ),
    h("p.prose.error", errors_differ && h("span.soft", "For example: "), message),
    h("p.soft.small", ADVICE[state]),
    outcomeIn(slot),
    h(
      "details",
      { ontoggle: (event) => Object.assign(members, { areShown: event.target.open }) },
      h(
        "summary",
        count > MAX_MEMBERS ? `Show the latest ${MAX_MEMBERS}` : `Show ${counted(count, "letter")}`,
      ),
      members.areShown &&
        whenRead(live("dead-letters", { capability, state, cause, limit: MAX_MEMBERS }), list),
    ),
  );
}

function list(found) {
  const item = ({ id, at, message }) => ({
    key: id,
    href: link(["letters", id]),
    lines: [h("span.clip", message), h("span.soft.small", `${id} · ${ago(at)}`)],
  });
  return h("div.choices", choices(found.map(item)));
}
