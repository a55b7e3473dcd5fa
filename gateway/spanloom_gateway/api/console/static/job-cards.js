// The cards on a job's page.

import { h } from "./dom.js";
import { capital, count, duration, moment, number, sum } from "./format.js";
import { pageOf } from "./paging.js";
import { HIDDEN, badge, card, facts, jobLink, reasonOf, sizeOf, table, withCode } from "./parts.js";
import { href, hrefWith } from "./route.js";

const MAX_MOMENTS = 500; // that the gateway keeps of a job
const PARENT_TERMS = { slice: "In slice", array: "In array", service: "Replica of" };

export function summaryCard({ why, held_gpus: held, parents, evictors }) {
  const { job, place_in_line: place, latest_start_s: latestS } = why;
  const { serving } = job;
  const evictor = job.runs.at(-1)?.preempted_by;
  const suffix = job.kind === "service" || job.kind === "array" ? " each" : "";
  return card(
    "Job",
    facts([
      ["Tenant", h("a", { href: href("jobs", { tenant: job.tenant }) }, job.tenant)],
      ["Has", held !== null && held !== job.gpus && count(held, "GPU")],
      ["Asks for", `${count(job.gpus, "GPU")}${suffix}, as ${job.class} at priority ${number(job.priority)}`],
      ...parents.map(({ id, name, kind }) => [PARENT_TERMS[kind], jobLink(id, name)]),
      ["Stopped for", evictor && evictorLink(evictor, evictors)],
      [
        "Replicas",
        serving &&
          `${number(serving.ready)} ready of ${number(serving.wanted)}, ` +
            `${number(serving.updated)} at revision ${serving.revision}`,
      ],
      ["Submitted", `${moment(job.submitted_s)} by ${job.submitted_by}`],
      ["In line", place && `${number(place)} in its tenant`],
      ["Starts by", latestS && moment(latestS)],
    ]),
  );
}

function evictorLink(id, names) {
  return id === HIDDEN ? "another tenant's job" : jobLink(id, names[id] ?? id);
}

/** Lists the jobs of a slice or an array, or the replicas of a service. */
export function membersCard({ kind }, { rows, pager }) {
  const title = kind === "service" ? "Its replicas" : "Its jobs";
  const name = ["Job", (job) => jobLink(job.id, job.name)];
  const state = ["State", (job) => badge(job.state)];
  const where = ["Clusters", (job) => job.clusters.join(", ")];
  return card(
    title,
    rows.length ? table([name, state, ["GPUs", sizeOf, "number"], where], rows) : "None.",
    pager,
  );
}

export function explanationCard({ job, explanation }, isWaiting) {
  if (!job.reason && !explanation.length) return null;
  return card(
    isWaiting ? "Why it waits" : job.runs.length ? "Placement" : "Outcome",
    job.reason && h("p", {}, reasonOf(job.reason)),
    explanation.map((line) => h("p", {}, withCode(line))),
  );
}

export function runsCard({ why, evictors }, nowS) {
  const { runs } = why.job;
  const item = (run) => {
    const clusters = [...new Set(run.workers.map(({ cluster }) => cluster))].join(", ");
    const gpus = sum(run.workers, (worker) => worker.gpus.length);
    const size = gpus ? count(gpus, `${run.model} GPU`) : count(run.workers.length, "worker");
    const evictor = run.preempted_by && [" by ", evictorLink(run.preempted_by, evictors)];
    const isSuspended = run.ended_by === "cancelled" && run.reason?.code === "suspended";
    const ending = isSuspended ? "suspended" : run.ended_by;
    return h(
      "div",
      { class: "item" },
      h(
        "div",
        { class: "spread" },
        `${size} in ${clusters}`,
        h("small", { class: "number" }, duration((run.end_s ?? nowS) - run.start_s)),
      ),
      h(
        "small",
        {},
        `Attempt ${run.attempt}, from ${moment(run.start_s)}`,
        run.ended_by && ` · ${ending.replace("_", " ")}`,
        evictor,
      ),
    );
  };
  const { rows, pager } = pageOf(runs.toReversed(), { parameter: "runs", size: 10 });
  return runs.length > 0 && card("Runs", rows.map(item), pager);
}

/** Lists a job's moments, each with a link to the region at that record. */
export function storyOf(moments) {
  const item = ({ sequence, at_s: atS, by, text }) => {
    const record = h("a", { href: hrefWith({ at: sequence }) }, `record ${number(sequence)}`);
    return h(
      "li",
      {},
      capital(text),
      h("small", {}, atS !== null && `${moment(atS)} · `, `${by} · `, record),
    );
  };
  const { rows, pager } = pageOf(moments, { parameter: "story", size: 25 });
  const gap = `Only the first moment and the latest ${number(MAX_MOMENTS - 1)} are kept here.`;
  return [
    h("ol", { class: "story" }, rows.map(item)),
    pager,
    moments.length >= MAX_MOMENTS && h("p", { class: "muted" }, gap),
  ];
}
