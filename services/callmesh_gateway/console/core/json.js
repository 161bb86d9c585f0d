// JSON, without losing digits.

const TOKEN = /"(?:[^"\\]+|\\.)*"?|\{\}|\[\]|[{}[\],:]/gs;

/** A whole number that JavaScript would round is kept as it was written. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source)
      ? JSON.rawJSON(source)
      : value,
  );

export const readable = (value) =>
  typeof value === "string" ? value : JSON.stringify(value, null, 2);

/** For JSON text that may have been cut short, or may be no JSON at all. */
export function readableText(text) {
  try {
    return readable(parse(text));
  } catch {
    return /^[{[]/.test(text) ? indented(text) : text;
  }
}

function indented(text) {
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(Math.max(depth, 0), 50))}`;
  return text.replace(TOKEN, (token) => {
    const [opens, closes] = [token === "{" || token === "[", token === "}" || token === "]"];
    depth += opens - closes;
    if (opens || token === ",") return token + line();
    if (closes) return line() + token;
    return token === ":" ? ": " : token;
  });
}
