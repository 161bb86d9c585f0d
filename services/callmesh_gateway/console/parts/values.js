// A call's input or output. Its event has the first 2 kB, and the rest is fetched on request.

import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { readableText } from "../core/json.js";
import { once } from "../core/live.js";
import { hold } from "../core/screen.js";
import { code, problem } from "./basics.js";
import { bigValue, describeBig } from "./big-values.js";

/** `side` is "input" or "output". */
export function callValue(run, call, side) {
  const preview = call[side];
  const big = call.id === run.run_id && run[`big_${side}`];
  if (big) return bigValue(big, side);
  if (describeBig(preview)) return h("p", describeBig(preview));
  if (!preview?.endsWith("…")) return preview && code(readableText(preview));
  const wish = hold(`whole ${side} ${call.id}`, () => ({ isMade: false }));
  const query = { capability: run.capability, call: call.id };
  const whole = wish.isMade ? once(path`runs/${run.run_id}/values/${side}`, query) : {};
  const onclick = () => Object.assign(wish, { isMade: true });
  const offer = h(
    "button",
    { onclick, "aria-disabled": wish.isMade && "true" },
    wish.isMade ? "Loading…" : `Show the whole ${side}`,
  );
  return [
    h(
      whole.data ? "div.whole-value" : "div",
      code(whole.data ? whole.data.value : readableText(preview)),
    ),
    whole.error && problem(sentence(whole.error.message)),
    !whole.data && h("p.row.soft.small", "These are its first 2 kB.", !whole.error && offer),
  ];
}
