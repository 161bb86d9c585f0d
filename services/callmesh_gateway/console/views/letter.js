import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { draft } from "../core/drafts.js";
import { ago } from "../core/format.js";
import { readableText } from "../core/json.js";
import { link, runLink } from "../core/links.js";
import { live } from "../core/live.js";
import { hold } from "../core/screen.js";
import { badge, card, code, facts, field, notice, problem, select } from "../parts/basics.js";
import { whenRead } from "../parts/lists.js";
import { outcomeIn, pendingElsewhere, pendingNotices } from "../parts/outcomes.js";
import { ADVICE, causeOf, handlers } from "./letter-actions.js";

const ENCODINGS = [
  "windows-1252",
  "utf-8",
  "utf-16le",
  "utf-16be",
  "windows-1250",
  "windows-1251",
  "koi8-r",
  "shift_jis",
  "gb18030",
  "big5",
  "euc-kr",
];

export function letter({ id }) {
  return whenRead(live(path`dead-letters/${id}`), (found) => {
    const { at, state, capability, service, failure, traceback, call, topic, partition, offset } =
      found;
    const slot = `letter ${id}`;
    const title = causeOf({
      capability,
      state: call ? "failed" : "rejected",
      count: 1,
      ...failure,
    });
    const record = original(found);
    const choice = (verb) => ({
      ids: [id],
      corrected: verb === "Redrive" ? record.correction() : null,
    });
    return h(
      "div.stack.page",
      { key: id },
      h(
        "header.row.spread",
        h("div.row", h("h1", title), badge(state)),
        state in ADVICE &&
          h("div.row", handlers({ slot, title, href: link(["letters", id]) }, choice)),
      ),
      outcomeIn(slot),
      pendingNotices(pendingElsewhere({ subject: id }), ({ action }) => `${action} this`),
      handling(found),
      facts({
        When: ago(at),
        "Given up by": service,
        Run: call && h("a.mono", { href: runLink(call.root) }, call.root),
        Record: topic && [topic, partition, offset].filter((part) => part != null).join(" · "),
        Id: h("code", id),
      }),
      card(
        "Why",
        (call?.failures.length ? call.failures : [failure]).map((each) =>
          h("p.problem.prose", each.message),
        ),
      ),
      traceback && card("Traceback", code(traceback)),
      record.element,
    );
  });
}

function handling({ state, handled, became }) {
  if (became)
    return problem(
      "It was redriven, and refused again. ",
      h("a", { href: link(["letters", became]) }, "Correct the new letter"),
    );
  return (
    handled &&
    notice(
      `It was ${state} ${ago(handled.at)}`,
      handled.reason && ` (${handled.reason})`,
      ". ",
      h("a", { href: "#/letters" }, "Back to the dead letters"),
    )
  );
}

function original({ id, state, key, value, headers, truncated, schema_id: schemaId }) {
  // Read as text, such a record would be damaged by its redrive.
  const isFramed = schemaId !== undefined;
  const decoded = isFramed || value?.base64 === undefined ? null : decoding(id, value.base64);
  const text = isFramed ? "" : (decoded?.text ?? value ?? "");
  const typed = draft(`correction ${id} ${decoded?.encoding}`, text);
  const canCorrect = state === "rejected";
  let help = "Edit it, and a redrive sends your correction.";
  if (decoded) help = "Check its letters. A redrive sends this text, as UTF-8.";
  if (isFramed) help = "A redrive sends the record as it was, or any JSON that you write here.";
  return {
    correction: () => (canCorrect && (typed.isEdited || decoded) ? typed.text : null),
    element: card(
      truncated ? "The start of the original" : "The original",
      decoded?.chooser,
      isFramed && [h("p", `It was written with schema ${schemaId}.`), code(value)],
      canCorrect
        ? field(
            "Value",
            h("textarea.mono", { ...typed.attributes, rows: 10, spellcheck: "false" }),
            help,
          )
        : code(readableText(text)),
      !canCorrect && typed.isEdited && [h("h3", "Your correction"), code(typed.text)],
      h("details", h("summary.soft", "Key and headers"), code({ key, headers })),
    ),
  };
}

/** For bytes that are not UTF-8. Only a person can tell which encoding gives the right letters. */
function decoding(id, base64) {
  const bytes = hold(`bytes ${id}`, () =>
    Uint8Array.from(atob(base64), (each) => each.charCodeAt(0)),
  );
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()];
  const { text: encoding, set } = draft(`encoding ${id}`, marked ?? ENCODINGS[0]);
  const chooser = select(
    "Encoding",
    ENCODINGS.map((name) => [name, name]),
    encoding,
    set,
  );
  return {
    encoding,
    text: new TextDecoder(encoding).decode(bytes),
    chooser: h("div.row", "Its bytes are not UTF-8. They are shown as", chooser),
  };
}
