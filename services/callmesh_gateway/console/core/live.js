// Keeps what a view shows up to date, and knows when it is not.

import { get, withQuery } from "./api.js";
import { now } from "./format.js";
import { hold, redraw } from "./screen.js";

const sleepers = new Set();

/**
 * Gives `{data, error, at}`. After an error, `data` is the last that came, and `at` is when.
 * It is read again every so many seconds while the tab is in view, until `isFinal(data)`.
 */
export function live(url, query, { seconds = 2, isFinal = () => false } = {}) {
  const address = withQuery(url, query);
  return hold(`live ${address}`, (signal) => {
    const source = { data: undefined, error: null, at: null };
    (async () => {
      while (!signal.aborted) {
        if (!document.hidden || !source.at) await read(source, address, signal);
        if (source.data !== undefined && isFinal(source.data)) return;
        await rest(seconds);
      }
    })();
    return source;
  });
}

export const once = (url, query) => live(url, query, { isFinal: () => true });

export function refreshAll() {
  for (const wake of sleepers) wake();
}

async function read(source, address, signal) {
  try {
    Object.assign(source, { data: await get(address, signal), error: null, at: now() });
  } catch (error) {
    source.error = error;
    if (error.status === 404) source.data = undefined;
  }
  redraw();
}

function rest(seconds) {
  return new Promise((done) => {
    const timer = setTimeout(wake, seconds * 1000);
    sleepers.add(wake);
    function wake() {
      clearTimeout(timer);
      sleepers.delete(wake);
      done();
    }
  });
}

document.addEventListener("visibilitychange", refreshAll);
addEventListener("online", refreshAll);
