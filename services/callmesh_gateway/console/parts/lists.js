// Shows what has been read from the gateway. "Nothing" is said only of a list that was read, is
// current and is empty.

import { h } from "../core/dom.js";
import { ago, sentence } from "../core/format.js";
import { live } from "../core/live.js";
import { empty, problem } from "./basics.js";

export const counts = () => live("counts", { children: true }, { seconds: 3 });

/** Calls `draw` with the data of a source from `live`, and says so if that is missing or old. */
export function whenRead({ data, error, at }, draw) {
  if (data !== undefined)
    return [
      error && problem(sentence(error.message), ` This was last read ${ago(at)}.`),
      draw(data),
    ];
  if (!error) return h("p.soft.loading", { role: "status" }, "Loading…");
  return empty(
    "This cannot be shown",
    sentence(error.message),
    !(error.status < 500) && " Trying again…",
  );
}

/** For a list with no rows. */
export function nothing(title, ...advice) {
  const { data, error } = counts();
  if (error || data?.is_current === false)
    return empty(
      "None is known",
      "The console is out of touch with the mesh, so there may be some.",
    );
  if (data?.indexing) return empty("None found yet", "Older records are still being indexed.");
  return empty(title, advice);
}

/** `columns` maps each heading to a function of a row. A column with nothing in it is left out. */
export function table(name, rows, keyOf, columns) {
  const all = Object.entries(columns).map(([title, cellOf]) => ({
    title,
    cells: rows.map(cellOf),
  }));
  const used = all.filter(({ cells }) => cells.some((cell) => cell || cell === 0));
  const line = (row, number) =>
    h(
      "tr",
      { key: keyOf(row, number) },
      used.map(({ title, cells }) => h("td", { key: title, "data-title": title }, [cells[number]])),
    );
  return h(
    "div.card.flush",
    { tabindex: 0, role: "group", "aria-label": name },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          used.map(({ title }) => h("th", { key: title, scope: "col" }, title)),
        ),
      ),
      h("tbody", rows.map(line)),
    ),
  );
}

/** Each item is `{key, href, lines, isChosen}`. */
export const choices = (items) =>
  items.map(({ key, href, lines, isChosen }) =>
    h("a", { key, href, "aria-current": isChosen && "true" }, lines),
  );

/** `links` maps each text to an address, or to nothing if there is no such page. */
export const pages = (links) =>
  Object.values(links).some(Boolean) &&
  h(
    "p.row.pages",
    Object.entries(links).map(([text, href]) => href && h("a", { href }, text)),
  );
