// Whatever has been typed and not sent. Every text box that leads to an action keeps its text here.

import { hold } from "./screen.js";
import { Stored } from "./storage.js";

const MAX_DRAFTS = 500;
const drafts = new Stored("drafts", MAX_DRAFTS);
const onScreen = new Set();

/** `original` is the text until someone types. Spread `attributes` into the box. */
export function draft(name, original = "") {
  hold(`draft ${name}`, (signal) => {
    onScreen.add(name);
    signal.addEventListener("abort", () => onScreen.delete(name));
  });
  const initial = original.replace(/\r\n?/g, "\n"); // as a text box would give it back
  const set = (text) => (text === initial ? drafts.delete(name) : drafts.set(name, text));
  const text = () => drafts.get(name) ?? initial;
  return {
    get text() {
      return text();
    },
    get isEdited() {
      return text() !== initial;
    },
    attributes: { key: name, value: text(), oninput: (event) => set(event.target.value) },
    set,
    removeStart: (start) => text().startsWith(start) && set(text().slice(start.length)),
  };
}

/** What the page's boxes hold now, for `hasChangedSince`. */
export const snapshot = () => [...onScreen].map((name) => [name, drafts.get(name) ?? null]);

export const hasChangedSince = (taken) =>
  taken.some(([name, text]) => (drafts.get(name) ?? null) !== text);
