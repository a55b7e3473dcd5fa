// Cuts long lists into pages. The page is a parameter of the address, so a view with two lists names two.
// `pageOf` and `rosterPage` return the page's `rows`, and a `pager`, which is null for a lone page.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { table } from "./parts.js";
import { current, hrefWith } from "./route.js";

/** Returns a card with a table of one page. */
export const pagedTable = (columns, { rows, pager }) =>
  h("div", { class: "card flush" }, table(columns, rows), pager);

/** Pages a list that is all at hand. `total` is larger if the gateway gave only the first rows. */
export function pageOf(all, { parameter = "page", size = 50, total = all.length } = {}) {
  const pages = Math.max(Math.ceil(all.length / size), 1);
  const page = Math.min(Math.max(Math.trunc(current()[parameter]) || 1, 1), pages);
  const start = (page - 1) * size;
  const rows = all.slice(start, start + size);
  const range = `${number(start + 1)}–${number(start + rows.length)} of ${number(total)}`;
  const text = total > all.length ? `${range}. Only the first ${number(all.length)} are listed.` : range;
  const [previous, next] = [page > 1 ? page - 1 : null, page < pages ? page + 1 : null];
  return { rows, pager: total > rows.length ? pagerOf(parameter, text, previous, next) : null };
}

/** Reads a page of `GET /v1/roster`. The address holds its cursor, so new jobs do not shift a later page. */
export async function rosterPage(query, signal, { parameter = "page", size = 50 } = {}) {
  const cursor = /^\d{1,15}$/.test(current()[parameter]) ? Number(current()[parameter]) : null;
  const [backwards, step] = query.order === "newest" ? ["oldest", 1] : ["newest", -1];
  const { rows, next } = await read(query, cursor, size, signal);
  let previous = null;
  if (cursor !== null && cursor + step >= 0) {
    const before = await read({ ...query, order: backwards }, cursor + step, size, signal);
    if (before.rows.length) previous = before.next === null ? "" : before.next - step;
  }
  const others =
    next === null ? "the last page" : previous === null ? "more follow" : "more before and after";
  const text = `${count(rows.length, "job")}, ${others}`;
  return { rows, pager: (previous ?? next) === null ? null : pagerOf(parameter, text, previous, next) };
}

/** Returns up to `size` rows from a cursor, and the cursor after them if any row lies there. */
async function read(query, from, size, signal) {
  const rows = [];
  for (let cursor = from; ;) {
    const page = await get("roster", { ...query, cursor, limit: size - rows.length || 1 }, signal);
    if (rows.length === size && page.jobs.length) return { rows, next: cursor };
    rows.push(...page.jobs);
    if (page.next === null) return { rows, next: null };
    cursor = Number(page.next);
  }
}

function pagerOf(parameter, text, previous, next) {
  const link = (label, page) =>
    h("a", { class: "button", href: page === null ? undefined : hrefWith({ [parameter]: page }) }, label);
  return h(
    "div",
    { class: "row pager" },
    h("span", { class: "muted grow" }, text),
    link("Previous", previous),
    link("Next", next),
  );
}
