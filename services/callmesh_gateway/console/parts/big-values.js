// A value that is in the blob store. The page says how big it is, and never loads it.

import { download } from "../core/api.js";
import { h } from "../core/dom.js";
import { sentence, size } from "../core/format.js";
import { hold, redraw } from "../core/screen.js";
import { problem } from "./basics.js";

const REFERENCE = /^\{"callmesh:blob":"[^"]*","bytes":(\d+)/;

const inWords = (bytes) => `A value of ${size(bytes)}, in the blob store.`;

/** In words, if the JSON text of a call's value is a reference. */
export function describeBig(preview) {
  const [, bytes] = REFERENCE.exec(preview ?? "") ?? [];
  return bytes && inWords(Number(bytes));
}

/** `big` is the API's `big_input`, `big_output` or `big_context`. */
export function bigValue(big, name) {
  const state = hold(`download ${big.download}`, () => ({ isBusy: false, error: null }));
  async function onclick() {
    if (state.isBusy) return;
    Object.assign(state, { isBusy: true, error: null });
    try {
      await download(big.download, `${name}.json`);
    } catch (error) {
      state.error = error.status ? error.message : "The download broke off.";
    }
    state.isBusy = false;
    redraw();
  }
  return [
    h(
      "p.row",
      inWords(big.bytes),
      h(
        "button",
        { onclick, "aria-disabled": state.isBusy && "true" },
        state.isBusy ? "Downloading…" : `Download the ${name}`,
      ),
    ),
    state.error && problem(sentence(state.error)),
  ];
}
