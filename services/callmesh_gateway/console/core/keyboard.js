// A shortcut focuses or clicks whichever element declares it in `aria-keyshortcuts`.

import { go } from "./links.js";

const BOXES = "input, textarea, select";
const OTHER_CHOICES = "button:not([aria-keyshortcuts]), a.button";
let lastFocused = null;

export function onFocus(event) {
  lastFocused = event.target;
}

export function onKey(event) {
  if (event.isComposing || event.altKey || document.querySelector("dialog[open]")) return;
  // A box can vanish under someone's hands, as when another person answers the question. What they
  // go on typing is still text, until they press Esc or move the focus.
  const hasLostBox = lastFocused?.matches(BOXES) && !lastFocused.isConnected;
  const isTyping = hasLostBox || event.target.matches(BOXES);
  const hasControl = event.ctrlKey || event.metaKey;
  if (event.key === "Escape" && isTyping) {
    document.querySelector("main").focus({ preventScroll: true });
  } else if (hasControl && event.key === "Enter" && event.target.matches(OTHER_CHOICES)) {
    event.preventDefault(); // it must not approve while Reject has the focus
  } else if (!hasLostBox && (hasControl || !isTyping)) {
    follow(hasControl ? `Control+${event.key}` : event.key, event);
  }
}

function follow(shortcut, event) {
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(shortcut)}"]`);
  if (!target && shortcut !== "/") return;
  event.preventDefault();
  if (!target) go("#/runs?find=1");
  else if (target.matches(BOXES)) target.focus();
  else if (!event.repeat) target.click();
}
