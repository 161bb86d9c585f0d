// Numbers and times, as people say them.

export const count = (n) =>
  n.toLocaleString("en", { notation: n >= 1e6 ? "compact" : "standard", maximumFractionDigits: 1 });

export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const size = (bytes) =>
  bytes < 1000
    ? counted(bytes, "byte")
    : bytes < 1e6
      ? `${Math.round(bytes / 1000)} kB`
      : `${(bytes / 1e6).toFixed(1)} MB`;

export const money = (usd) => `$${usd >= 1 || !usd ? usd.toFixed(2) : usd.toPrecision(2)}`;

export function duration(seconds) {
  if (seconds == null) return "–";
  for (const [unit, length] of [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
  ]) {
    if (seconds >= length)
      return `${(seconds / length).toFixed(seconds >= 10 * length ? 0 : 1)} ${unit}`;
  }
  return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
}

export const now = () => Date.now() / 1000;

export const ago = (at) => (now() - at < 5 ? "just now" : `${roughly(now() - at)} ago`);

/** `late` goes before a time that has passed. */
export const fromNow = (at, late = "") =>
  at > now() ? `in ${roughly(at - now())}` : `${late}${ago(at)}`;

export const dateAndTime = (at) => new Date(at * 1000).toLocaleString();

export const roughly = (seconds) => duration(Math.max(Math.round(seconds), 1)).replace(/\.\d/, "");

export const clock = (at) =>
  new Date(at * 1000).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });

export const cost = ({ tokens, usd } = {}) =>
  [tokens && counted(tokens, "token"), usd && money(usd)].filter(Boolean).join(", ");

/** The mesh's messages begin in lower case, and have no full stop. */
export const sentence = (text) =>
  (/[.?!…]$/.test(text) ? text : `${text}.`).replace(/^[a-z](?=[a-z]* )/, (first) =>
    first.toUpperCase(),
  );
