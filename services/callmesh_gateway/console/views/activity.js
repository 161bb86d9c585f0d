import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { badge, heading } from "../parts/basics.js";
import { nothing, pages, table, whenRead } from "../parts/lists.js";

const PAGE = 100;

export function activity({ query: { before, subject } }) {
  return [
    heading("Activity", subject && h("a", { href: "#/activity" }, "Show all activity")),
    whenRead(live("audit", { before, subject, limit: PAGE }), (entries) => [
      entries.length
        ? table("Actions", entries, ({ position }) => position, COLUMNS)
        : none(before, subject),
      pages({
        Latest: before && link(["activity"], { subject }),
        Earlier:
          entries.length === PAGE &&
          link(["activity"], { subject, before: entries.at(-1).position }),
      }),
    ]),
  ];
}

function none(before, subject) {
  const title = before
    ? "There is nothing earlier"
    : subject
      ? "Nobody has acted on this through a gateway"
      : "Nobody has done anything yet";
  return nothing(
    title,
    "What is asked of a gateway is recorded here, with its outcome. The command line records nothing.",
  );
}

const COLUMNS = {
  When: ({ at }) => new Date(at * 1000).toLocaleString(),
  Who: ({ by }) => by,
  "Asked to": (entry) =>
    h(
      "div.clip",
      `${entry.action} `,
      subjectOf(entry),
      h(
        "p.soft.small.clip",
        [entry.subject && entry.capability, entry.detail].filter(Boolean).join(" · "),
      ),
    ),
  Outcome: ({ state, reason }) =>
    h(
      "div.wraps",
      badge(state),
      h(
        "p.soft.small",
        state === "pending" ? "No worker has read it yet." : reason && sentence(reason),
      ),
    ),
};

function subjectOf({ action, capability, subject, title }) {
  if (!subject) return capability;
  const to = (href, text) => h("a", { href }, `${text} `, title ?? h("span.mono", subject));
  if (action === "answer") return to(link(["inbox", subject]), "question");
  if (action !== "redrive" && action !== "discard") return to(runLink(subject, capability), "run");
  return subject.includes(" ") ? subject : to(link(["letters", subject]), "dead letter");
}
