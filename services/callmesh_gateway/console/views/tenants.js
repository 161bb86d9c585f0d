// Each tenant's share of the capabilities that serve their tenants in turn.

import { h } from "../core/dom.js";
import { ago, count, sentence } from "../core/format.js";
import { live } from "../core/live.js";
import { problem } from "../parts/basics.js";
import { table } from "../parts/lists.js";

const MAX_ROWS = 50;

export function tenants() {
  const { data, error, at } = live("tenants", {}, { seconds: 5 });
  if (!data?.tenants.length) return null;
  const busiest = data.tenants.toSorted((a, b) => b.waiting - a.waiting).slice(0, MAX_ROWS);
  const more = data.tenants.length - busiest.length;
  return [
    error && problem(sentence(error.message), ` The tenants were last counted ${ago(at)}.`),
    table("Tenants", busiest, ({ capability, tenant }) => `${capability} ${tenant}`, {
      Tenant: ({ tenant }) => tenant,
      Capability: ({ capability }) => capability,
      Running: ({ running }) => count(running),
      Waiting: ({ waiting, is_exact }) => `${is_exact ? "" : "at least "}${count(waiting)}`,
      Why: ({ is_limited }) => is_limited && "It is at its own limit.",
    }),
    more > 0 && h("p.soft.small", `And ${count(more)} more, with less waiting.`),
  ];
}
