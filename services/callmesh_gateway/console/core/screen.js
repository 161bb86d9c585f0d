// Draws the whole console again whenever anything changes.
//
// A view is a function from the address to a description. What it needs between drawings, such as
// a poll or a stream, it asks for by name with `hold`. That is let go when no view asks for it, so
// nothing outlives its page, and an answer for one address can never be shown under another.

import { patch } from "./dom.js";

const held = new Map();
let asked = new Set();
let draw = () => {};
let timer = null;

export function mount(root, view) {
  draw = () => {
    clearTimeout(timer);
    [timer, asked] = [null, new Set()];
    patch(root, [view()], () => queueMicrotask(draw));
    for (const [name, { controller }] of held) {
      if (asked.has(name)) continue;
      controller.abort();
      held.delete(name);
    }
  };
  setInterval(redraw, 1000); // for the times that are shown
  draw();
}

export const drawNow = () => draw();

/** Soon, so that a burst of tokens costs one drawing. */
export function redraw() {
  timer ??= setTimeout(() => draw(), 30);
}

/** `make` is called once, with a signal that is aborted when its result is let go. */
export function hold(name, make) {
  asked.add(name);
  if (!held.has(name)) {
    const controller = new AbortController();
    held.set(name, { controller, value: make(controller.signal) });
  }
  return held.get(name).value;
}

export const sleep = (seconds) => new Promise((done) => setTimeout(done, seconds * 1000));
