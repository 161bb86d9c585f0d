// What stands on every page: the menu, and whatever makes the page less than the whole truth.

import { session } from "../core/api.js";
import { h } from "../core/dom.js";
import { ago, count } from "../core/format.js";
import { notice, problem, select } from "../parts/basics.js";
import { counts } from "../parts/lists.js";
import { signOut } from "./sign-in.js";

const THEMES = [
  ["", "System theme"],
  ["light", "Light"],
  ["dark", "Dark"],
];

export function menu(pages, current) {
  const { name, role, namespace } = session.me;
  const open = counts().data ?? {};
  const entry = ([key, { title, counted }]) =>
    h(
      "a",
      { href: `#/${key}`, "aria-current": key === current && "page" },
      title,
      open[counted] > 0 && h("span.badge.wait", count(open[counted])),
    );
  return h(
    "nav",
    { "aria-label": "Pages" },
    h(
      "div.brand",
      h("img", { src: "static/icon.svg", alt: "", width: 30 }),
      h("div", "callmesh", h("span.soft.small.clip", namespace)),
    ),
    h("div.entries", [...pages].map(entry)),
    h(
      "div.settings",
      select("Theme", THEMES, localStorage.getItem("theme"), setTheme),
      sessionStorage.getItem("token") &&
        h(
          "button",
          { onclick: signOut, "aria-label": `Sign out ${name}` },
          "Sign out",
          h("span.wide", ` ${name}`),
        ),
    ),
    role === "read" && h("p.soft.small.role", "Your token is read-only."),
  );
}

export function warnings() {
  const { data, error, at } = counts();
  if (error)
    return problem(
      `${error.message} Nothing on this page is being updated`,
      at ? `: it is from ${ago(at)}.` : ".",
    );
  if (!data) return null;
  return [
    !data.is_current &&
      problem(
        "The gateway cannot reach Kafka, or is catching up with it. What you see may be out of date.",
      ),
    data.down.length > 0 &&
      problem(
        `No worker is running for ${data.down.join(", ")}. Work and actions wait in Kafka until one is.`,
      ),
    data.indexing &&
      notice(
        `Still indexing older records: ${Math.floor(data.indexing.done * 100)}% done. Older runs may be missing from lists and counts.`,
      ),
    data.workers.map((text) => notice(text)),
  ];
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
}

setTheme(localStorage.getItem("theme") ?? "");
