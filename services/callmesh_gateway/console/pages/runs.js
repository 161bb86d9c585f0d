import { get } from "../api.js";
import { h, link, redraw, runLink } from "../dom.js";
import { ago, cost, duration } from "../format.js";
import { badge, empty, keepFresh, select, table } from "../parts.js";

const STATUSES = ["running", "waiting", "held", "paused", "parked", "completed", "failed", "cancelled"];

export async function runs({ query, signal }) {
  const filter = Object.fromEntries(query);
  const list = h("div.stack");
  async function load() {
    const asked = JSON.stringify(filter);
    const page = await get("runs", { ...filter, children: Boolean(filter.capability || filter.search) }, signal);
    if (asked === JSON.stringify(filter)) redraw(list, [page.runs.map(cellsOf), page.next, Boolean(page.indexing), asked], () => draw(page, filter));
  }
  function choose(name, value) {
    Object.assign(filter, { [name]: value, before: null });
    history.replaceState(null, "", link(["runs"], filter));
    load().catch(() => {}); // the next refresh says what is wrong
  }
  const names = (await get("capabilities", {}, signal)).map(({ name }) => [name, name]);
  const words = "Search by ticket or run id";
  const oninput = (event) => choose("search", event.target.value.trim());
  const controls = [
    h("input", { type: "search", size: 28, placeholder: `${words}  /`, "aria-label": words, value: filter.search, oninput }),
    select("Status", [["", "Any status"], ...STATUSES.map((each) => [each, each])], filter.status, (value) => choose("status", value)),
    select("Capability", [["", "Any capability"], ...names], filter.capability, (value) => choose("capability", value)),
  ];
  return [h("header.row.spread", h("h1", "Runs"), h("div.row", controls)), keepFresh(load, 2, signal), list];
}

const cellsOf = (run) => [run.run_id, run.status, ago(run.started_at), run.detail];

function draw({ runs, next, indexing }, filter) {
  if (!runs.length && indexing) return empty("No run found yet", "Older runs are still being indexed.");
  if (!runs.length) {
    return Object.values(filter).some(Boolean)
      ? empty("No run matches", "A search matches the start of an id. An ended run is kept for a day, by default.")
      : empty("No runs yet", "Produce a record to an input topic, or ", h("a", { href: "#/try" }, "try a capability"), ".");
  }
  const rows = runs.map((run) => [
    h(run.key ? "a" : "a.mono", { href: runLink(run.run_id, run.capability) }, run.key ?? run.run_id),
    run.capability,
    badge(run.status),
    ago(run.started_at),
    run.ended_at && duration(run.ended_at - run.started_at),
    cost(run.usage),
    h("span.soft", { title: run.detail }, run.detail),
  ]);
  return [
    table(["Run", "Capability", "Status", "Began", "Took", "Cost", "Detail"], rows),
    next && h("a", { href: link(["runs"], { ...filter, before: next }) }, "Older runs"),
  ];
}
