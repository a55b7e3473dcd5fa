// The list of all jobs, newest first.

import { h, patch } from "./dom.js";
import { capital, duration } from "./format.js";
import { pagedTable, rosterPage } from "./paging.js";
import { age, badge, choices, empty, jobLink, parentsOf, sizeOf, tenantFilter } from "./parts.js";
import { adjust } from "./route.js";

const STAGES = ["", "placed", "waiting", "ended"];

export class JobsView {
  #filters = h("div", { class: "row grow" });
  #rows = h("div", {});
  #search = h("input", {
    type: "search",
    placeholder: "Name or id",
    "aria-label": "Find a job",
    oninput: () => adjust({ text: this.#search.value, page: "" }, "search"),
  });
  element = h(
    "div",
    { class: "column page" },
    h("div", { class: "row" }, this.#filters, this.#search),
    this.#rows,
  );

  follow({ text = "" }) {
    if (this.#search.value !== text) this.#search.value = text;
  }

  async show({ at, tenant, text, stage: asked }, nowS, signal) {
    const stage = STAGES.includes(asked) ? asked : "";
    const page = await rosterPage({ at, stage, tenant, text: text?.trim(), order: "newest" }, signal);
    patch(
      this.#filters,
      h("h1", {}, "Jobs"),
      choices("Stage", "stage", STAGES, stage, (name) => capital(name || "all")),
      tenantFilter(tenant),
    );
    const nothing =
      tenant || text || stage
        ? "No job matches."
        : ["No jobs yet. Try ", h("code", {}, "spanloom submit"), "."];
    patch(
      this.#rows,
      page.rows.length || page.pager
        ? pagedTable(columnsOf(nowS), page)
        : h("div", { class: "card" }, empty(nothing)),
    );
  }
}

function columnsOf(nowS) {
  return [
    [
      "Job",
      (job) => [jobLink(job.id, job.name), job.kind !== "job" && [" ", badge(job.kind)], parentsOf(job)],
    ],
    ["State", (job) => badge(job.state)],
    ["Tenant", (job) => job.tenant],
    ["Class", (job) => job.class, "optional"],
    ["GPUs", sizeOf, "number"],
    ["Clusters", (job) => job.clusters.join(", "), "optional"],
    ["Submitted", (job) => age(job.submitted_s, nowS, " ago"), "number optional"],
    ["By", (job) => job.submitted_by, "optional"],
    [
      "Latest run",
      (job) => job.start_s !== null && duration((job.end_s ?? nowS) - job.start_s),
      "number optional",
    ],
  ];
}
