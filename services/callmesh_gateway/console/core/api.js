// Talks to the gateway. The token lives in this tab only, and never in a cookie or a URL.

import { parse } from "./json.js";

const READ_SECONDS = 10;
const WRITE_SECONDS = 20;
const SAVE_SECONDS = 60;

export const session = { me: null, needsToken: false };

export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function withQuery(url, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  const given = pairs.filter(([, value]) => value || value === 0);
  return given.length ? `${url}?${new URLSearchParams(given)}` : url;
}

/** The error of a refusal has a `status`. One without means that no answer came. */
export async function request(url, { body, headers = {}, signal }) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${url}`, {
    method: body === undefined ? "GET" : "POST",
    headers: {
      "Content-Type": "application/json",
      ...(token && { Authorization: `Bearer ${token}` }),
      ...headers,
    },
    body,
    signal,
  });
  if (response.ok) return response;
  session.needsToken ||= response.status === 401 && token === sessionStorage.getItem("token");
  const { detail } = await response.json().catch(() => ({}));
  const message = detail ?? `The gateway's address answered with error ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function exchange(url, seconds, { signal, ...options }) {
  const signals = [AbortSignal.timeout(seconds * 1000), signal].filter(Boolean);
  try {
    const text = await (
      await request(url, { ...options, signal: AbortSignal.any(signals) })
    ).text();
    return text ? parse(text) : {};
  } catch (error) {
    throw error.status ? error : new Error("The gateway does not answer.");
  }
}

export const get = (url, signal) => exchange(url, READ_SECONDS, { signal });

/** A plain link could not send the token. It has no time limit, as the file may be huge. */
export async function download(url, name) {
  const href = URL.createObjectURL(await (await request(url, {})).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVE_SECONDS * 1000);
}

/** Only `actions.js` may send what changes anything. `body` is JSON text. */
export const post = (url, body, key) =>
  exchange(url, WRITE_SECONDS, { body, headers: key ? { "Idempotency-Key": key } : {} });
