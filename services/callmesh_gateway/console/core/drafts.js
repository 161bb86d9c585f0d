// Whatever has been typed and not sent. Every text box that leads to an action keeps its text here.

import { Stored } from "./storage.js";

const MAX_DRAFTS = 500;
const drafts = new Stored("drafts", MAX_DRAFTS);

/** `original` is the text until someone types. Spread `attributes` into the box. */
export function draft(name, original = "") {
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
    removeStart: (start) => text().startsWith(start) && set(text().slice(start.length)),
  };
}
