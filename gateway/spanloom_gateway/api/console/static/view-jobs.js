// The list of all jobs, newest first.

import { list } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, duration, moment, number } from "./format.js";
import { badge, choices, empty, jobLink, table } from "./parts.js";
import { adjust, current } from "./route.js";

const PAGE = 100;
const MAX_ROWS = 1000;
const STAGES = ["", "placed", "waiting", "ended"];

const kindOf = ({ kind, slice }) =>
  kind !== "job" ? [" ", badge(kind)] : slice && h("span", { class: "muted" }, ` in ${slice}`);
const NAME = ["Job", (job) => [jobLink(job.id, job.name), kindOf(job)]];
const TENANT = ["Tenant", (job) => job.tenant];
const GPUS = ["GPUs", (job) => number(job.gpus), "number"];
const STATE = ["State", (job) => badge(job.state)];
const age = (timeS, nowS, suffix = "") => h("span", { title: moment(timeS) }, duration(nowS - timeS), suffix);

class Listing {
  #filters = h("div", { class: "row grow" });
  #rows = h("div", { class: "card flush" });
  #more = h("div", { class: "row" });
  #search = h("input", {
    type: "search",
    placeholder: "Name or id",
    "aria-label": "Find a job",
    value: current().text,
    oninput: () => adjust({ text: this.#search.value }),
  });
  element = h(
    "div",
    { class: "column page" },
    h("div", { class: "row" }, this.#filters, this.#search),
    this.#rows,
    this.#more,
  );

  async fill({ at, tenant, text, rows }, signal, { heading, query, columns, nothing }) {
    const limit = Math.min(Number(rows) || PAGE, MAX_ROWS);
    const found = await list("roster", "jobs", { ...query, at, tenant, text, limit }, signal, limit);
    const clear = h(
      "button",
      { "aria-label": "Show every tenant", onclick: () => adjust({ tenant: "" }) },
      `${tenant} ×`,
    );
    patch(this.#filters, heading, tenant && clear);
    patch(
      this.#rows,
      found.rows.length ? table(columns, found.rows) : empty(tenant || text ? "No job matches." : nothing),
    );
    const more = h("button", { onclick: () => adjust({ rows: limit + 3 * PAGE }) }, "Show more");
    patch(
      this.#more,
      found.hasMore &&
        (limit < MAX_ROWS ? more : h("span", { class: "muted" }, "There are more. Search to find them.")),
    );
  }
}

export class JobsView extends Listing {
  show(route, nowS, signal) {
    const stage = STAGES.includes(route.stage) ? route.stage : "";
    return this.fill(route, signal, {
      heading: [
        h("h1", {}, "Jobs"),
        choices("Stage", "stage", STAGES, stage, (name) => capital(name || "all")),
      ],
      query: { stage, order: "newest" },
      nothing: stage
        ? "No job is at this stage."
        : ["No jobs yet. Try ", h("code", {}, "spanloom submit"), "."],
      columns: [
        ...[NAME, STATE, TENANT, ["Class", (job) => job.class], GPUS],
        ["Clusters", (job) => job.clusters.join(", ")],
        ["Submitted", (job) => age(job.submitted_s, nowS, " ago"), "number"],
        ["By", (job) => job.submitted_by],
        [
          "Latest run",
          (job) => job.start_s !== null && duration((job.end_s ?? nowS) - job.start_s),
          "number",
        ],
      ],
    });
  }
}
