// The frame around the pages: signing in, the menu, and which page the address names.

import { get, session } from "./api.js";
import { fill, h, redraw } from "./dom.js";
import { count } from "./format.js";
import { activity } from "./pages/activity.js";
import { inbox } from "./pages/inbox.js";
import { letters } from "./pages/letters.js";
import { overview } from "./pages/overview.js";
import { run } from "./pages/run.js";
import { runs } from "./pages/runs.js";
import { tryIt } from "./pages/try.js";
import { empty, field, keepFresh, select } from "./parts.js";

const PAGES = new Map([
  ["", { title: "Overview", draw: overview }],
  ["runs", { title: "Runs", draw: (page) => (page.id ? run(page) : runs(page)) }],
  ["try", { title: "Try it", draw: tryIt }],
  ["inbox", { title: "Inbox", draw: inbox, counted: "questions" }],
  ["letters", { title: "Dead letters", draw: letters, counted: "dead_letters" }],
  ["activity", { title: "Activity", draw: activity }],
]);

const [nav, main] = ["nav", "main"].map((tag) => document.querySelector(tag));
let leaving = new AbortController();
let counts = {};

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [path, search] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  const page = PAGES.get(name);
  document.title = `${page?.title ?? "Not found"} · callmesh`;
  try {
    session.me ??= await get("me");
    drawMenu(name);
    keepFresh(async () => drawMenu(name, await get("counts", {}, signal)), 3, signal);
    const given = { id: id && decodeURIComponent(id), query: new URLSearchParams(search), signal };
    const content = page ? await page.draw(given) : empty("There is no such page", "Choose one from the menu.");
    if (!signal.aborted) fill(main, content);
  } catch (error) {
    if (!signal.aborted) fill(main, empty("This cannot be shown", error.message, " ", h("button", { onclick: show }, "Try again")));
  }
}

function drawMenu(current, latest = counts) {
  counts = latest;
  const { name, role, namespace } = session.me;
  const indexed = counts.indexing && Math.floor(counts.indexing.done * 100);
  const themes = [["", "System theme"], ["light", "Light"], ["dark", "Dark"]];
  redraw(nav, [current, counts.questions, counts.dead_letters, counts.is_current, indexed, counts.workers, name], () => [
    h("div.brand", h("img", { src: "static/icon.svg", alt: "", width: 30 }), h("div", "callmesh", h("span.soft.small.clip", namespace))),
    [...PAGES].map(([key, { title, counted }]) =>
      h("a", { href: `#/${key}`, "aria-current": key === current && "page" }, title, counts[counted] > 0 && h("span.badge.wait", count(counts[counted]))),
    ),
    h(
      "footer",
      counts.is_current === false && h("p.problem.small", { role: "status" }, "Catching up with Kafka. What you see may be out of date."),
      counts.indexing && h("p.notice.small", { role: "status" }, `Still indexing older records: ${indexed}% done. Older runs may be missing from lists and counts.`),
      counts.workers?.map((text) => h("p.notice.small", { role: "status" }, text)),
      select("Theme", themes, localStorage.getItem("theme") ?? "", setTheme),
      sessionStorage.getItem("token") && h("button", { onclick: signOut }, `Sign out ${name}${role === "read" ? " (read-only)" : ""}`),
    ),
  ]);
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
}

function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

function askForToken() {
  leaving.abort();
  const token = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const problem = h("p.problem", sessionStorage.getItem("token") && "That token was not accepted.");
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", token.value.trim());
    session.me = null;
    show();
  }
  const help = "Whoever runs this gateway has given it a list of tokens.";
  fill(main, h("h1", "Sign in"), h("form.card", { onsubmit }, field("Token", token, help), problem, h("div", h("button.primary", "Sign in"))));
  token.focus();
}

session.onRefused = askForToken;
setTheme(localStorage.getItem("theme") ?? "");
addEventListener("hashchange", () => show().then(() => main.contains(document.activeElement) || main.focus({ preventScroll: true })));
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  search ? search.focus() : (location.hash = "#/runs");
});
show();
