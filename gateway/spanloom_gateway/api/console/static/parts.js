// The small pieces that several views share.

import { h } from "./dom.js";
import { capital, duration, moment, number } from "./format.js";
import { adjust, href } from "./route.js";

export const HIDDEN = "hidden"; // the id that a member is given for another tenant's job

export const badge = (state) => h("span", { class: `badge ${state}` }, state);
export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), children);
export const empty = (text) => h("div", { class: "empty" }, text);
export const swatch = (colour) => h("span", { class: "swatch", "--colour": colour });
export const reasonOf = ({ code, message }) => [badge(code), " ", message];
export const jobLink = (id, name) => h("a", { class: "name", href: href("job", { id }) }, name);
export const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));
export const commas = (items) => items.map((item, at) => [at > 0 && ", ", item]);
export const jobLinks = (ids, names) => commas(ids.map((id, at) => jobLink(id, names[at])));

/** Returns a button that names the tenant that a view is narrowed to, if any, and widens it again. */
export const tenantFilter = (tenant) =>
  tenant &&
  h(
    "button",
    { "aria-label": "Show every tenant", onclick: () => adjust({ tenant: "", page: "" }) },
    `${tenant} ×`,
  );

/** Returns how long ago a time was, with the time itself as its title. */
export const age = (timeS, nowS, suffix = "") =>
  timeS !== null && h("span", { title: moment(timeS) }, duration(nowS - timeS), suffix);

/** Returns links to the slice, array or service that a row of the roster belongs to. */
export function parentsOf({ parents }) {
  const link = ({ id, name }) => [" in ", h("a", { href: href("job", { id }) }, name)];
  return h("span", { class: "muted" }, parents.map(link));
}

/** Returns the GPUs that a row of the roster has, and those that it asked for if they differ. */
export function sizeOf({ gpus, held_gpus: held }) {
  return held === null || held === gpus
    ? number(gpus)
    : [number(held), h("span", { class: "muted" }, ` of ${number(gpus)}`)];
}

/** Returns buttons that set one parameter of the address, and go back to the first page. */
export function choices(label, parameter, values, chosen, nameOf = capital) {
  const button = (value) =>
    h(
      "button",
      { "aria-pressed": value === chosen, onclick: () => adjust({ [parameter]: value, page: "" }) },
      nameOf(value),
    );
  return h("div", { class: "choices", role: "group", "aria-label": label }, values.map(button));
}

/** Returns a stacked bar with marks across it. Each fill and mark is an amount and a colour. */
export function bar(whole, fills, marks = []) {
  const sized = ([amount, colour]) => ({
    "--share": `${(100 * amount) / (whole || 1)}%`,
    "--colour": colour,
  });
  return h(
    "div",
    { class: "bar", "aria-hidden": true },
    fills.filter(([amount]) => amount > 0).map((fill) => h("span", sized(fill))),
    marks.map((mark) => h("i", { class: "mark", ...sized(mark) })),
  );
}

/** Returns a table. A column is a heading, a function from a row to its cell, and perhaps a class. */
export function table(columns, rows) {
  const cells = (row) =>
    columns.map(([heading, cellOf, kind]) => h("td", { class: kind, "data-heading": heading }, cellOf(row)));
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        columns.map(([heading, , kind]) => h("th", { class: kind }, heading)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((row) => h("tr", {}, cells(row))),
    ),
  );
}

/** Returns a list of terms and values, leaving out the terms with no value. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl",
    {},
    given.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
  );
}
