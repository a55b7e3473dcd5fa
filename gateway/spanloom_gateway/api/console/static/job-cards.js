// The cards on a job's page.

import { h } from "./dom.js";
import { capital, count, duration, moment, number, sum } from "./format.js";
import { badge, card, facts, jobLink, reasonOf, table } from "./parts.js";
import { adjust, href } from "./route.js";

const MAX_RUNS = 10;
const HIDDEN = "hidden"; // the id that a member is given for another tenant's job

export function summaryCard({ job, place_in_line: place, latest_start_s: latestS }) {
  const { serving } = job;
  const suffix = job.kind === "service" || job.kind === "array" ? " each" : "";
  return card(
    "Job",
    facts([
      ["Tenant", h("a", { href: href("jobs", { tenant: job.tenant }) }, job.tenant)],
      ["Asks for", `${count(job.gpus, "GPU")}${suffix}, as ${job.class} at priority ${job.priority}`],
      ["In slice", job.slice],
      ["In array", job.array && jobLink(job.array, job.array)],
      ["Replica of", job.service],
      [
        "Replicas",
        serving &&
          `${serving.ready} ready of ${serving.wanted}, ${serving.updated} at revision ${serving.revision}`,
      ],
      ["Submitted", `${moment(job.submitted_s)} by ${job.submitted_by}`],
      ["In line", place && `${number(place)} in its tenant`],
      ["Starts by", latestS && moment(latestS)],
    ]),
  );
}

/** Lists the jobs of a slice or an array, or the replicas of a service. */
export function membersCard({ kind }, { rows, hasMore }) {
  const title = `${hasMore ? "Latest" : "Its"} ${kind === "service" ? "replicas" : "jobs"}`;
  const name = ["Job", (job) => jobLink(job.id, job.name)];
  const state = ["State", (job) => badge(job.state)];
  const where = ["Clusters", (job) => job.clusters.join(", ")];
  return card(
    title,
    rows.length ? table([name, state, ["GPUs", (job) => number(job.gpus), "number"], where], rows) : "None.",
  );
}

export function explanationCard({ job, explanation }, isWaiting) {
  const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));
  if (!job.reason && !explanation.length) return null;
  return card(
    isWaiting ? "Why it waits" : job.runs.length ? "Placement" : "Outcome",
    job.reason && h("p", {}, reasonOf(job.reason)),
    explanation.map((line) => h("p", {}, withCode(line))),
  );
}

export function runsCard({ runs }, nowS) {
  const item = (run) => {
    const clusters = [...new Set(run.workers.map(({ cluster }) => cluster))].join(", ");
    const gpus = sum(run.workers, (worker) => worker.gpus.length);
    const size = gpus ? count(gpus, `${run.model} GPU`) : count(run.workers.length, "worker");
    const evictor = run.preempted_by &&
      run.preempted_by !== HIDDEN && [" by ", jobLink(run.preempted_by, run.preempted_by)];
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
  const title = runs.length > MAX_RUNS ? `The last ${MAX_RUNS} of ${number(runs.length)} runs` : "Runs";
  return runs.length > 0 && card(title, runs.slice(-MAX_RUNS).map(item));
}

/** Lists a job's moments, each with a link to the region at that record. */
export function storyOf(moments) {
  const item = ({ sequence, at_s: atS, by, text }) => {
    const record = h(
      "button",
      { class: "link", onclick: () => adjust({ at: sequence }) },
      `record ${number(sequence)}`,
    );
    return h(
      "li",
      {},
      capital(text),
      h("small", {}, atS !== null && `${moment(atS)} · `, `${by} · `, record),
    );
  };
  return h("ol", { class: "story" }, moments.map(item));
}
