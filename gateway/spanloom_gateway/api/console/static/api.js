// Calls the gateway's public API with this tab's token.

const TOKEN_KEY = "spanloom.token";
const TRANSIENT_STATUSES = [429, 502, 503, 504];
const RETRY_MS = 700;

/** Dispatches `retrying`, with a message, while a request is retried, and `refused` for a bad token. */
export const apiEvents = new EventTarget();
const retryNotices = new Map(); // by request

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

/** Fetches a route, and retries transient failures (such as an unfinished replay) until the signal aborts. */
export async function get(path, query = {}, signal = undefined) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  const url = `v1/${path}?${new URLSearchParams(given)}`;
  const request = Symbol(path);
  try {
    for (;;) {
      try {
        return await fetchOnce(url, signal);
      } catch (error) {
        if (!TRANSIENT_STATUSES.includes(error.status)) throw error;
        report(request, error.message);
        await pause(RETRY_MS);
      }
    }
  } finally {
    if (retryNotices.has(request)) report(request, null);
  }
}

/** Follows a list's pages, which may be short or empty, for at least `minRows` rows. */
export async function list(path, key, query, signal, minRows = Infinity) {
  const rows = [];
  let cursor = null;
  do {
    const page = await get(path, { ...query, cursor }, signal);
    rows.push(...page[key]);
    cursor = page.next;
  } while (cursor !== null && rows.length < minRows);
  return { rows, hasMore: cursor !== null };
}

export function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

async function fetchOnce(url, signal) {
  const headers = { Authorization: `Bearer ${token.get()}` };
  let response, body;
  try {
    response = await fetch(url, { headers, signal, cache: "no-store" });
    body = await response.json();
  } catch {
    signal?.throwIfAborted();
    throw new Problem(503, "the gateway does not answer, so this may be out of date");
  }
  if (response.status === 401) apiEvents.dispatchEvent(new CustomEvent("refused", { detail: body.detail }));
  if (!response.ok) throw new Problem(response.status, body.detail);
  return body;
}

function report(request, sentence) {
  if (sentence) retryNotices.set(request, sentence);
  else retryNotices.delete(request);
  apiEvents.dispatchEvent(new CustomEvent("retrying", { detail: [...retryNotices.values()].at(-1) }));
}
