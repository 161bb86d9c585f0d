import { h } from "../core/dom.js";
import { ago, cost, count, duration } from "../core/format.js";
import { amend, link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { badge, heading, notice, select, statusOf } from "../parts/basics.js";
import { describeBig } from "../parts/big-values.js";
import { capabilities } from "../parts/hold-ups.js";
import { nothing, pages, table, whenRead } from "../parts/lists.js";

const STATUSES = [
  "pending",
  "running",
  "waiting",
  "held",
  "paused",
  "parked",
  "completed",
  "failed",
  "cancelled",
];
const PAGE = 50;
const MAX_UNREAD = 500;
const NO_RUNS = { runs: [] };

export const runs = ({ query: { find, ...filter } }) => [
  heading("Runs", controls(filter, find)),
  list(filter),
];

function list(filter) {
  const { status, capability, before } = filter;
  const words = filter.search?.trim();
  const unread = (limit) => live("backlog", { words, capability, limit });
  if (status === "pending")
    return whenRead(unread(MAX_UNREAD), (backlog) => results(NO_RUNS, backlog, filter));
  const backlog = status || before ? { data: {} } : unread(PAGE);
  // The overview counts runs that other runs have called, so a filter must find them too.
  const children = Boolean(words || status || capability);
  return whenRead(
    live("runs", { words, status, capability, before, children, limit: PAGE }),
    (page) => {
      const draw = (requests) => results(page, requests, filter);
      // Runs need not wait for the unread requests to be counted, but "no run" must.
      return page.runs.length ? draw(backlog.data) : whenRead(backlog, draw);
    },
  );
}

function controls(filter, isFocused) {
  const choose = (name) => (value) =>
    amend(link(["runs"], { ...filter, [name]: value, before: null }));
  const names = new Set(
    [...(capabilities().data ?? []).map(({ name }) => name), filter.capability].filter(Boolean),
  );
  const search = {
    type: "search",
    placeholder: "Customer, subject, decision, id…",
    "aria-label": "Search by customer, subject, decision, id or any word of the input",
    "aria-keyshortcuts": "/",
    maxlength: 500,
    value: filter.search ?? "",
    oninput: (event) => choose("search")(event.target.value),
    onmount: (box) => isFocused && box.focus(),
  };
  return [
    h("input.search", search),
    select(
      "Status",
      [["", "Any status"], ...STATUSES.map((each) => [each, each])],
      filter.status,
      choose("status"),
    ),
    select(
      "Capability",
      [["", "Any capability"], ...[...names].map((name) => [name, name])],
      filter.capability,
      choose("capability"),
    ),
  ];
}

function results({ runs, next }, { requests = [], matching = 0, is_exact = true } = {}, filter) {
  const listed = new Set(runs.map((run) => `${run.capability} ${run.run_id}`));
  const waiting = requests.filter((each) => !listed.has(`${each.capability} ${each.run_id}`));
  const rows = [...waiting.map(asRun), ...runs];
  const newest = filter.before && link(["runs"], { ...filter, before: null });
  if (!rows.length) return [noRuns(filter), pages({ "Newest runs": newest })];
  const total = `${is_exact ? "" : "Over "}${count(matching)} requests wait for a worker to read them.`;
  return [
    (matching > requests.length || !is_exact) &&
      notice(`${total} ${count(requests.length)} are listed.`),
    table("Runs", rows, (run, number) => `${run.capability} ${run.run_id ?? number}`, COLUMNS),
    pages({
      "Newest runs": newest,
      "Older runs": next && link(["runs"], { ...filter, before: next }),
    }),
  ];
}

const asRun = (request) => ({
  ...request,
  status: "pending",
  started_at: request.sent_at,
  detail: "no worker has read it",
});

const COLUMNS = {
  Run: (run) =>
    h(
      "div.run",
      run.run_id
        ? h(
            run.key ? "a" : "a.mono",
            { href: runLink(run.run_id, run.capability) },
            run.key ?? run.run_id,
          )
        : h("span", run.name ?? "A new record"),
      h("span.soft.small", ` ${run.capability}`),
      h("p.clip", { title: run.title }, run.title ?? describeBig(run.input) ?? run.input),
    ),
  Customer: (run) => run.customer,
  Status: (run) =>
    h(
      "div.status",
      badge(statusOf(run)),
      " ",
      run.decision && badge(run.decision),
      run.detail && h("p.soft.small.clip", { title: run.detail }, run.detail),
    ),
  Began: (run) => ago(run.started_at),
  Took: (run) => run.ended_at && duration(run.ended_at - run.started_at),
  Cost: (run) => cost(run.usage),
};

function noRuns(filter) {
  if (filter.before) return nothing("There are no older runs");
  if (!Object.values(filter).some(Boolean)) {
    return nothing(
      "No runs yet",
      "Produce a record to an input topic, or ",
      h("a", { href: "#/try" }, "try a capability"),
      ".",
    );
  }
  return nothing(
    "No run matches",
    "Each word must begin a word of the input, or be the decision. An ended run is kept for a day, by default. ",
    h("a", { href: "#/runs" }, "Show every run"),
  );
}
