// Makes a form from a JSON Schema. Whatever has no plain control gets a box for JSON.

import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { parse } from "../core/json.js";
import { field, options } from "./basics.js";

const LONG_TEXT = /body|text|task|message|reply|prompt|question|description|instructions/;

/** `read()` gives the value, or throws an error that names the field. `owner` names its drafts. */
export function formFor(owner, schema, name) {
  const whole = resolve(schema, schema);
  if (!whole.properties) {
    const { element, read, typed } = control(owner, whole, name, { required: true, isLong: true });
    return {
      element,
      typed: [typed].filter(Boolean),
      read: () => read() ?? (whole.type === "string" ? "" : null),
    };
  }
  const parts = Object.entries(whole.properties).map(([key, part]) => {
    const manner = { required: whole.required?.includes(key), isLong: LONG_TEXT.test(key) };
    return [key, control(owner, resolve(part, schema), key, manner)];
  });
  return {
    element: h(
      "div.stack",
      parts.map(([, part]) => part.element),
    ),
    typed: parts.map(([, part]) => part.typed).filter(Boolean),
    read: () =>
      Object.fromEntries(
        parts.map(([key, part]) => [key, part.read()]).filter(([, value]) => value !== undefined),
      ),
  };
}

/** Follows a reference, and takes "this or null" as this. */
function resolve(part, root) {
  for (let steps = 0; steps < 20; steps += 1) {
    const { $ref, anyOf, ...rest } = part ?? {};
    const kinds = anyOf?.filter((each) => each.type !== "null");
    if ($ref) part = { ...root.$defs?.[$ref.split("/").at(-1)], ...rest };
    else if (kinds?.length === 1) part = { ...kinds[0], ...rest };
    else break;
  }
  return part ?? {};
}

function control(owner, schema, name, { required, isLong }) {
  const typed = draft(`${owner} ${name}`);
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  const kind = choices
    ? "choice"
    : ["string", "integer", "number"].includes(schema.type)
      ? schema.type
      : "json";
  const placeholder = schema.default == null ? null : JSON.stringify(schema.default);
  const given = {
    ...typed.attributes,
    placeholder,
    required: Boolean(required) && kind !== "json",
  };
  const input = {
    choice: () =>
      h(
        "select",
        given,
        options([["", "Choose…"], ...choices.map((each) => [JSON.stringify(each), String(each)])]),
      ),
    string: () => (isLong ? h("textarea", { ...given, rows: 4 }) : h("input", given)),
    integer: () => h("input", { ...given, type: "number", step: 1 }),
    number: () => h("input", { ...given, type: "number", step: "any" }),
    json: () =>
      h("textarea.mono", {
        ...given,
        rows: 3,
        placeholder: placeholder ?? "JSON",
        spellcheck: "false",
      }),
  }[kind]();
  function read() {
    if (typed.text === "" || kind === "string") return typed.text || undefined;
    try {
      return parse(typed.text);
    } catch {
      if (kind !== "json") return Number(typed.text); // such as .5, which JSON would not allow
      throw new Error(`${name} is not JSON. Text needs quotes, as in "hello".`);
    }
  }
  return {
    element: field(
      required ? name : `${name} (optional)`,
      input,
      schema.properties ? null : schema.description,
    ),
    read,
    typed: typed.text,
  };
}
