// The frame around the views: which one the address names, and what every page has.

import { session } from "./core/api.js";
import { h } from "./core/dom.js";
import { onFocus, onKey } from "./core/keyboard.js";
import { here } from "./core/links.js";
import { once } from "./core/live.js";
import { drawNow, mount } from "./core/screen.js";
import { empty } from "./parts/basics.js";
import { ignoreSecondClick } from "./parts/buttons.js";
import { confirmation, decide } from "./parts/confirm.js";
import { whenRead } from "./parts/lists.js";
import { tray } from "./parts/outcomes.js";
import { activity } from "./views/activity.js";
import { inbox } from "./views/inbox.js";
import { letter } from "./views/letter.js";
import { letters } from "./views/letters.js";
import { menu, warnings } from "./views/menu.js";
import { overview } from "./views/overview.js";
import { run } from "./views/run.js";
import { runs } from "./views/runs.js";
import { schedules } from "./views/schedules.js";
import { signIn } from "./views/sign-in.js";
import { tryIt } from "./views/try.js";

const PAGES = new Map([
  ["", { title: "Overview", view: overview }],
  ["runs", { title: "Runs", view: (address) => (address.id ? run(address) : runs(address)) }],
  ["schedules", { title: "Schedules", view: schedules }],
  ["try", { title: "Try it", view: tryIt }],
  ["inbox", { title: "Inbox", view: inbox, counted: "questions" }],
  [
    "letters",
    {
      title: "Dead letters",
      view: (address) => (address.id ? letter(address) : letters(address)),
      counted: "dead_letters",
    },
  ],
  ["activity", { title: "Activity", view: activity }],
]);

function frame() {
  if (session.needsToken) return h("main.alone", signIn());
  const me = once("me");
  session.me = me.data;
  if (!me.data) return h("main.alone", whenRead(me));
  const name = location.hash.slice(2).split(/[/?]/)[0];
  document.title = `${PAGES.get(name)?.title ?? "Not found"} · callmesh`;
  const content = h("div.stack.page", { key: name }, pageFor(name));
  return [
    menu(PAGES, name),
    h("main", { tabindex: -1 }, h("div.stack.warnings", warnings()), content),
    tray(),
    confirmation(),
  ];
}

/** A fault in a view must say so, and not leave the last drawing in place as if it were current. */
function pageFor(name) {
  try {
    return (
      PAGES.get(name)?.view(here()) ?? empty("There is no such page", "Choose one from the menu.")
    );
  } catch (error) {
    reportError(error);
    return empty("This cannot be shown", error.message);
  }
}

function onNavigation() {
  decide(false);
  document.querySelector("main").focus({ preventScroll: true });
  scrollTo(0, 0);
  drawNow(); // or the last page's buttons would stand under the new address
}

addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("focusin", onFocus);
addEventListener("keydown", onKey);
addEventListener("hashchange", onNavigation);
mount(document.getElementById("console"), frame);
