// The queue in the order of its jobs' turns, with why each waits and when it may start.

import { get, list } from "./api.js";
import { h, patch } from "./dom.js";
import { count, duration, moment, number } from "./format.js";
import { pageOf } from "./paging.js";
import { age, empty, jobLink, parentsOf, reasonOf, table, tenantFilter } from "./parts.js";
import { isWithin } from "./rights.js";
import { adjust, href } from "./route.js";

const MAX_ROWS = 1000;
const MAX_OUTSIDE = 200;

export class QueueView {
  #heading = h("div", { class: "row grow" });
  #lists = h("div", { class: "column" });
  #search = h("input", {
    type: "search",
    placeholder: "Name or id",
    "aria-label": "Find a job",
    oninput: () => adjust({ text: this.#search.value, page: "", outside: "" }, "search"),
  });
  element = h(
    "div",
    { class: "column page" },
    h("div", { class: "row" }, this.#heading, this.#search),
    this.#lists,
  );

  follow({ text = "" }) {
    if (this.#search.value !== text) this.#search.value = text;
  }

  async show({ at, tenant, text = "" }, nowS, signal) {
    const { jobs, waiting } = await get("queue", { at, limit: MAX_ROWS }, signal);
    const isWhole = jobs.length === waiting;
    const others = isWhole ? await outsideOf(jobs, at, signal) : { rows: [], hasMore: true };
    const matches = (job) =>
      (!tenant || isWithin(job.tenant, tenant)) &&
      (job.name.toLowerCase().includes(text.toLowerCase()) || job.id.startsWith(text));
    const inTurn = jobs.map((job, index) => ({ ...job, turn: index + 1 })).filter(matches);
    const turns = pageOf(inTurn, { total: tenant || text ? inTurn.length : waiting });
    const outside = pageOf(others.rows.filter(matches), { parameter: "outside" });
    patch(
      this.#heading,
      h("h1", {}, "Queue"),
      h("span", { class: "muted" }, `${count(waiting, "job")}, in the order of their turns.`),
      tenantFilter(tenant),
    );
    const [first, last] = columnsOf(nowS);
    const turn = ["Turn", (job) => number(job.turn), "number"];
    const start = ["Estimated start", (job) => estimateOf(job, nowS)];
    patch(
      this.#lists,
      h(
        "div",
        { class: "card flush" },
        inTurn.length
          ? table([turn, ...first, ...(at === undefined ? [start] : []), last], turns.rows)
          : empty(jobs.length ? "No job matches." : "Nothing waits for its turn."),
        turns.pager,
      ),
      inTurn.length > 0 &&
        at === undefined &&
        h("p", { class: "muted" }, "Estimates are no promise: they change as jobs come and go."),
      outside.rows.length > 0 && [
        h("h2", {}, "Suspended, in a slice, or not yet in line"),
        h("div", { class: "card flush" }, table([...first, last], outside.rows), outside.pager),
      ],
      others.hasMore &&
        h(
          "p",
          { class: "muted" },
          "More jobs wait than this page reads. ",
          h("a", { href: href("jobs", { stage: "waiting", tenant, text }) }, "Search them all."),
        ),
    );
  }
}

/** Returns the waiting jobs that are not in the region's queue. */
async function outsideOf(queued, at, signal) {
  const [ids, most] = [new Set(queued.map(({ id }) => id)), queued.length + MAX_OUTSIDE];
  const { rows, hasMore } = await list(
    "roster",
    "jobs",
    { at, stage: "waiting", limit: Math.min(most, MAX_ROWS) },
    signal,
    most,
  );
  return { rows: rows.filter(({ id }) => !ids.has(id)), hasMore };
}

function columnsOf(nowS) {
  const first = [
    ["Job", (job) => [jobLink(job.id, job.name), h("small", {}, job.tenant, parentsOf(job))]],
    ["GPUs", (job) => number(job.gpus), "number"],
    ["Class", (job) => job.class, "optional"],
    ["Priority", (job) => number(job.priority), "number optional"],
    ["Age", (job) => age(job.submitted_s, nowS), "number optional"],
  ];
  return [first, ["Why it waits", ({ reason }) => reason && reasonOf(reason), "reason"]];
}

function estimateOf({ estimated_start_s: startS }, nowS) {
  if (startS === null) return h("span", { class: "muted" }, "No estimate");
  const wait = startS - nowS < 1 ? "About now" : `In about ${duration(startS - nowS)}`;
  return h("span", { class: "estimate", title: `Estimated: ${moment(startS)}` }, wait);
}
