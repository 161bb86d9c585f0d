import { h } from "../core/dom.js";
import { ago, clock, count, counted, duration, money, now, roughly } from "../core/format.js";
import { go, link } from "../core/links.js";
import { live } from "../core/live.js";
import { heading, select, toneOf } from "../parts/basics.js";
import { whyIdle } from "../parts/hold-ups.js";
import { counts, table, whenRead } from "../parts/lists.js";
import { map } from "./map.js";
import { tenants } from "./tenants.js";

const SPANS = [
  ["15", "Last 15 minutes"],
  ["60", "Last hour"],
  ["360", "Last 6 hours"],
  ["1440", "Last day"],
];
const OLD_SECONDS = 30;
const NOTABLE_WAIT_SECONDS = 5;

export function overview({ query: { minutes = "15" } }) {
  const [figures, backlog] = [
    live("overview", { minutes }, { seconds: 3 }),
    live("backlog", {}, { seconds: 3 }).data,
  ];
  const span = select("Time span", SPANS, minutes, (value) => go(link([""], { minutes: value })));
  return [
    heading("Overview", span),
    openRuns(counts().data?.open_runs),
    whenRead(figures, (data) => [
      h("div.charts", pastTiles(data), waitingTiles(data.buckets, backlog)),
      map(data, backlog?.capabilities ?? {}),
      waits(backlog?.capabilities ?? {}),
      // Only while there is work, since it puts a query to every partition.
      Object.keys(backlog?.capabilities ?? {}).length > 0 && tenants(),
    ]),
  ];
}

function openRuns(byStatus) {
  const badges = Object.entries(byStatus ?? {}).map(([status, n]) =>
    h(
      `a.badge.${toneOf(status)}`,
      { key: status, href: link(["runs"], { status }) },
      `${count(n)} ${status}`,
    ),
  );
  return h(
    "p.row.open-runs",
    h("span.soft", "Open runs:"),
    badges,
    byStatus && !badges.length && "none",
  );
}

function pastTiles({ buckets, median_seconds, p95_seconds }) {
  const sum = (name) => buckets.reduce((total, bucket) => total + bucket[name], 0);
  const latency = `median, and 95% in ${duration(p95_seconds)}, without waits for people`;
  const inMoney = sum("usd") > 0;
  return [
    tile(
      "Throughput",
      count(sum("completed") + sum("failed")),
      `runs ended, of which ${count(sum("failed"))} failed`,
      chart(
        buckets,
        { "": (b) => b.completed + b.failed, bad: (b) => b.failed },
        (b) => `${b.completed} completed, ${b.failed} failed`,
      ),
    ),
    tile(
      "Latency",
      duration(median_seconds),
      median_seconds == null ? "no run has ended" : latency,
      chart(
        buckets,
        { faint: (b) => b.p95_seconds, "": (b) => b.median_seconds },
        (b) => `median ${duration(b.median_seconds)}, 95% in ${duration(b.p95_seconds)}`,
      ),
    ),
    tile(
      "Spend",
      money(sum("usd")),
      counted(sum("tokens"), "token"),
      chart(
        buckets,
        { "": (b) => (inMoney ? b.usd : b.tokens) },
        (b) => `${money(b.usd)}, ${counted(b.tokens, "token")}`,
      ),
    ),
  ];
}

function waitingTiles(buckets, backlog) {
  const backlogChart = chart(buckets, { wait: (b) => b.backlog + b.queued }, (b) =>
    b.backlog == null ? "not counted" : `${b.backlog} unread, ${b.queued} queued`,
  );
  const waitChart = chart(buckets, { wait: (b) => b.oldest_wait }, (b) => duration(b.oldest_wait));
  if (!backlog || now() - backlog.at > OLD_SECONDS) {
    const why = backlog ? `last counted ${ago(backlog.at)}` : "not counted yet";
    return [tile("Backlog", "–", why, backlogChart), tile("Oldest wait", "–", why, waitChart)];
  }
  const { unread, queued, is_exact, oldest_wait } = backlog;
  return [
    tile(
      "Backlog",
      `${is_exact ? "" : "up to "}${count(unread + queued)}`,
      `${count(unread)} unread, ${count(queued)} queued`,
      backlogChart,
    ),
    tile(
      "Oldest wait",
      oldest_wait ? duration(oldest_wait) : "None",
      "for a worker or a call, not a person",
      waitChart,
    ),
  ];
}

const tile = (title, figure, note, drawChart) =>
  h(
    "section.card",
    { "aria-label": title },
    h("h2.soft", title),
    h("p.figure", figure),
    h("p.soft.small.note", note),
    drawChart(title),
  );

/** `series` maps a class to what it measures. Later ones are drawn in front. */
const chart = (buckets, series, say) => (title) => {
  const highest =
    Math.max(...buckets.flatMap((bucket) => Object.values(series).map((of) => of(bucket) ?? 0))) ||
    1;
  const columns = buckets.map((bucket, x) => [
    Object.entries(series).map(([kind, of]) => {
      const height = (100 * (of(bucket) ?? 0)) / highest;
      return height > 0 && h(`rect.${kind}`, { x: x + 0.1, width: 0.8, y: 100 - height, height });
    }),
    h(
      "rect.column",
      { x, width: 1, y: 0, height: 100 },
      h("title", `${clock(bucket.at)}: ${say(bucket)}`),
    ),
  ]);
  const frame = {
    viewBox: `0 0 ${buckets.length} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `${title} over time`,
  };
  return h("svg.chart", frame, columns);
};

function waits(backlogs) {
  const rows = Object.entries(backlogs)
    .map(([name, backlog]) => ({ name, ...backlog }))
    .filter(({ since }) => now() - since > NOTABLE_WAIT_SECONDS);
  if (!rows.length) return null;
  return table("What is waiting", rows, ({ name }) => name, {
    "Waiting for": ({ name }) => name,
    Unread: ({ unread }) => count(unread),
    Queued: ({ queued }) => count(queued),
    "Oldest wait": ({ since }) => roughly(now() - since),
    Why: ({ name }) => whyIdle(name),
  });
}
