// The calendar: bookings and maintenance that have not ended.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count, duration, moment, number, sum } from "./format.js";
import { pageOf } from "./paging.js";
import { badge, card, empty, jobLink, swatch, table } from "./parts.js";
import { lanes } from "./spans.js";

const COLOURS = { booking: "var(--running)", maintenance: "var(--leaving)" };
const MAX_NAMED = 4;
const PAGE = 20;

const nameOf = ({ name }) => name ?? "Another tenant's";

export class CalendarView {
  element = h("div", { class: "column page" });

  async show({ at }, nowS, signal) {
    const { rows, pager } = pageOf((await get("calendar", { at }, signal)).entries, { size: PAGE });
    patch(
      this.element,
      h(
        "div",
        { class: "row" },
        h("h1", {}, "Calendar"),
        h("span", { class: "muted" }, "Bookings and maintenance that have not ended."),
      ),
      rows.length
        ? [aheadCard(rows, nowS), h("div", { class: "card flush" }, table(columnsOf(nowS), rows), pager)]
        : h("div", { class: "card" }, empty("Nothing is booked, and no maintenance is planned.")),
    );
  }
}

function aheadCard(entries, nowS) {
  const lane = (entry) => {
    const title = `${moment(entry.from_s)} to ${moment(entry.to_s)}`;
    return {
      label: nameOf(entry),
      spans: [{ fromS: entry.from_s, toS: entry.to_s, colour: COLOURS[entry.kind], title }],
    };
  };
  return card(
    "From now",
    lanes(nowS, Math.max(...entries.map((entry) => entry.to_s)), entries.map(lane)),
    h(
      "div",
      { class: "row legend muted item" },
      h("span", {}, swatch(COLOURS.booking), "Booking"),
      h("span", {}, swatch(COLOURS.maintenance), "Maintenance"),
    ),
  );
}

function columnsOf(nowS) {
  const what = (entry) => [
    h("span", { class: "name" }, nameOf(entry)),
    h(
      "small",
      {},
      entry.kind === "booking" ? ["Booking", entry.tenant && ` for ${entry.tenant}`] : "Maintenance",
      entry.made_by && `, by ${entry.made_by}`,
    ),
  ];
  const when = (entry) => [
    entry.state === "active"
      ? [badge("active"), ` for ${duration(entry.to_s - nowS)} more`]
      : `In ${duration(entry.from_s - nowS)}, for ${duration(entry.to_s - entry.from_s)}`,
    h("small", {}, `${moment(entry.from_s)} to ${moment(entry.to_s)}`),
  ];
  const gpus = (entry) => [
    number(entry.gpus),
    entry.gpus_short > 0 && h("small", {}, `${number(entry.gpus_short)} short`),
  ];
  const where = ({ nodes }) =>
    `${count(
      sum(Object.values(nodes), (names) => names.length),
      "node",
    )} in ${Object.keys(nodes).join(", ")}`;
  const atRisk = ({ jobs_at_risk: ids }) =>
    ids.length
      ? [
          ids.slice(0, MAX_NAMED).map((id) => [jobLink(id, id), " "]),
          ids.length > MAX_NAMED && `and ${number(ids.length - MAX_NAMED)} more`,
        ]
      : "–";
  return [
    ["Entry", what],
    ["When", when, "reason"],
    ["GPUs", gpus, "number"],
    ["Where", where, "optional"],
    ["Jobs at risk", atRisk],
  ];
}
