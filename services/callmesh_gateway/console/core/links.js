// The console's addresses.

import { withQuery } from "./api.js";

export const link = (parts, query) =>
  withQuery(`#/${parts.map(encodeURIComponent).join("/")}`, query);

export const runLink = (id, capability) => link(["runs", id], { capability });

export function go(address) {
  location.hash = address;
}

/** For a change, such as a letter typed in a search, that the Back button should pass over. */
export const amend = (address) => history.replaceState(null, "", address);

export function here() {
  const [, path, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  const [page, id] = path.split("/");
  return {
    page,
    id: id && decodeURIComponent(id),
    query: Object.fromEntries(new URLSearchParams(search)),
  };
}
