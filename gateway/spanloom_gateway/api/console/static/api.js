// Calls the gateway's public API with this tab's token.

const TOKEN_KEY = "spanloom.token";
const TRANSIENT_STATUSES = [429, 502, 503, 504];
const RETRY_MS = 700;
const WARNING_HEADER = "Spanloom-Warning";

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
        return await fetchOnce(url, { signal });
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

/** Sends a request once, since it may change something. `warn` is given the gateway's warnings. */
export function send(method, path, body = undefined, headers = {}, warn = undefined) {
  return fetchOnce(`v1/${path}`, { method, body: JSON.stringify(body), headers }, warn);
}

export function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

// The token travels in a header and never in a cookie, so another site's request cannot carry it.
async function fetchOnce(url, request, warn = undefined) {
  const headers = { ...request.headers, Authorization: `Bearer ${token.get()}` };
  let response, body;
  try {
    response = await fetch(url, { ...request, headers, cache: "no-store" });
    body = await response.json();
  } catch {
    request.signal?.throwIfAborted();
    const doubt = request.method ? "it may not have got this request" : "this may be out of date";
    throw new Problem(503, `the gateway does not answer, so ${doubt}`);
  }
  if (response.status === 401) apiEvents.dispatchEvent(new CustomEvent("refused", { detail: body.detail }));
  if (!response.ok) throw new Problem(response.status, body.detail);
  if (response.headers.has(WARNING_HEADER)) warn?.(response.headers.get(WARNING_HEADER));
  return body;
}

function report(request, sentence) {
  if (sentence) retryNotices.set(request, sentence);
  else retryNotices.delete(request);
  apiEvents.dispatchEvent(new CustomEvent("retrying", { detail: [...retryNotices.values()].at(-1) }));
}
