// Who calls whom, how each capability is, and the buttons that pause them.

import { perform } from "../core/actions.js";
import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { link } from "../core/links.js";
import { badge, card, empty, toneOf } from "../parts/basics.js";
import { actionButton } from "../parts/buttons.js";
import { confirmed } from "../parts/confirm.js";
import { graph } from "../parts/graph.js";
import { healthOf } from "../parts/hold-ups.js";

const EFFECTS = {
  Pause:
    "Nothing new will start for it, anywhere in the mesh. Its calls wait, or use their fallbacks, and their timeouts still count.",
  Resume: "The work that has waited for it will start.",
};

export function map({ capabilities, calls }, backlogs) {
  if (!capabilities.length)
    return empty(
      "No service has registered",
      "Start one with ",
      h("code", "callmesh worker module:service"),
      ", in this namespace.",
    );
  const tripped = new Set(
    capabilities.filter((each) => each.breaker_open).map((each) => each.name),
  );
  const nodes = capabilities.map(({ name, service, status }) => {
    const health =
      status === "serving" && tripped.has(name) ? "breaker open" : healthOf({ status });
    const { unread = 0, queued = 0 } = backlogs[name] ?? {};
    const title = h("strong.clip", h("a", { href: link(["try", name]), title: name }, name));
    const about = h(
      "p.soft.small.clip",
      health === "serving" ? service : badge(health),
      unread + queued > 0 && ` · ${count(unread + queued)} waiting`,
    );
    return {
      id: name,
      tone: toneOf(health),
      content: [h("div", title, about), toggle(name, status === "paused" ? "Resume" : "Pause")],
    };
  });
  const edges = calls.map(([from, to]) => ({ from, to, tone: tripped.has(to) ? "bad" : null }));
  return card("Who calls whom", graph("Capabilities", nodes, edges));
}

function toggle(name, verb) {
  const slot = `capability ${name}`;
  async function press() {
    if (!(await confirmed(`${verb} ${name}?`, h("p", EFFECTS[verb]), `${verb} it`))) return;
    await perform({
      slot,
      verb,
      about: name,
      href: "#/",
      url: path`capabilities/${name}/${verb.toLowerCase()}`,
    });
  }
  return actionButton(slot, verb, press, { label: `${verb} ${name}` });
}
