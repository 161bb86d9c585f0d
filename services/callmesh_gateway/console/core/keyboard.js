// A shortcut focuses or clicks whichever element declares it in `aria-keyshortcuts`.

import { go } from "./links.js";

const BOXES = "input, textarea, select";

export function onKey(event) {
  if (event.isComposing || event.altKey || document.querySelector("dialog[open]")) return;
  const [isTyping, hasControl] = [event.target.matches(BOXES), event.ctrlKey || event.metaKey];
  if (event.key === "Escape" && isTyping)
    return document.querySelector("main").focus({ preventScroll: true });
  if (isTyping && !hasControl) return;
  const name = hasControl ? `Control+${event.key}` : event.key;
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(name)}"]`);
  if (!target && name !== "/") return;
  event.preventDefault();
  if (!target) go("#/runs?find=1");
  else if (target.matches(BOXES)) target.focus();
  else if (!event.repeat) target.click();
}
