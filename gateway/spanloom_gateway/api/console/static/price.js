// Words a price: which jobs would be stopped, and what work they would lose.

import { send } from "./api.js";
import { h } from "./dom.js";
import { count, moment, number } from "./format.js";
import { commas, jobLink, table } from "./parts.js";

export const atMost = ({ is_upper_bound: isBound }) => (isBound ? "at most " : "");

/** Asks one of the `prices` routes, and returns what `confirmAction` wants of a quote. */
export async function quotePrice(path, body) {
  const price = await send("POST", `${path}/prices`, body);
  const { stopped, staying, hidden_jobs: hidden, dropped_jobs: dropped, staying_jobs: stay } = price;
  return {
    stops: [stopped.map(({ id }) => id).sort(), price.stopped_jobs, hidden],
    content: [
      stopsOf(stopped, price.stopped_jobs, hidden, price.cost),
      dropped > 0 && h("p", {}, `${count(dropped, "waiting job")} would be cancelled.`),
      stay > 0 &&
        h(
          "p",
          {},
          `${count(stay, "job")} would stay on drained nodes for now: `,
          commas(staying.map(({ id, name }) => jobLink(id, name))),
          stay > staying.length ? " and others." : ".",
        ),
    ],
  };
}

/** Returns the price's headline, and a row for each listed job. `hidden` counts other tenants' jobs. */
export function stopsOf(jobs, own, hidden, cost) {
  if (!own && !hidden)
    return h("p", { class: "verdict" }, "No running job is stopped now, and no work is lost.");
  const loss = cost.redone
    ? `${atMost(cost)}${count(cost.redone, "GPU-hour")} of unsaved work would be lost`
    : "no work would be lost";
  const columns = [
    ["Job", (job) => [jobLink(job.id, job.name), mannerOf(job)]],
    ["Tenant", (job) => job.tenant, "optional"],
    ["GPUs", (job) => number(job.gpus), "number"],
    ["GPU-hours lost", (job) => atMost(job.cost) + number(job.cost.redone), "number"],
  ];
  return [
    h(
      "div",
      { class: "verdict costly" },
      own > 0 && h("p", {}, `${count(own, "job")} would be stopped, and ${loss}.`),
      hidden > 0 && h("p", {}, `${count(hidden, "job")} outside your tenants would be stopped.`),
    ),
    own > 0 && h("div", { class: "stops" }, table(columns, jobs)),
    own > jobs.length && h("p", { class: "muted" }, `These are the ${number(jobs.length)} costliest.`),
    cost.overhead > 0 &&
      h(
        "p",
        { class: "muted" },
        `Saving and restarting would take about ${count(cost.overhead, "GPU-hour")}.`,
      ),
    cost.is_upper_bound &&
      h("p", { class: "muted" }, "A job that reports no checkpoints may have saved unseen."),
  ];
}

function mannerOf({ may_save: maySave, expected_s: expectedS }) {
  if (expectedS)
    return h("small", {}, `not before it pays, at about ${moment(expectedS)}; its loss is as of now`);
  return maySave === false && h("small", {}, "with no time to save");
}
