// A job's runs on a line of time, with why each ended, what it lost, and its workers' output.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count, duration, moment, number } from "./format.js";
import { pageOf } from "./paging.js";
import { HIDDEN, badge, card, empty, jobLink, swatch, table } from "./parts.js";
import { atMost } from "./price.js";
import { rights, whyNot } from "./rights.js";
import { href, hrefWith } from "./route.js";
import { lanes } from "./spans.js";
import { WorkerLog } from "./worker-log.js";

const [WAITED, RAN, REDONE] = ["wire", "running", "faulty"].map((name) => `var(--${name})`);
const PAGE = 10;

export class RunsView {
  #runs = h("div", { class: "column" });
  #log = new WorkerLog();
  element = h("div", { class: "column page" }, this.#runs, this.#log.element);

  async show(route, _, signal) {
    const timeline = await get(`jobs/${encodeURIComponent(route.id)}/timeline`, { at: route.at }, signal);
    const { job, runs } = timeline;
    const chosen = runs.find(({ attempt }) => String(attempt) === route.attempt) ?? runs.at(-1);
    const { rows, pager } = pageOf(runs.toReversed(), { size: PAGE });
    const mayRead = (await rights(route, signal)).actsFor(job.tenant);
    patch(
      this.#runs,
      h(
        "div",
        { class: "row" },
        h("h1", {}, "Runs of ", h("a", { href: href("job", { id: job.id }) }, job.name)),
        badge(job.state),
      ),
      runs.length
        ? [
            timelineCard(timeline, rows.toReversed()),
            h("div", { class: "card flush" }, table(columnsOf(timeline, chosen), rows), pager),
          ]
        : h("div", { class: "card" }, empty("It has not run yet.")),
    );
    this.#log.element.hidden = !chosen;
    if (chosen)
      this.#log.show(job.id, chosen, route.worker, !mayRead && whyNot(route, "read this job's output"));
  }
}

/** Draws the listed runs, each after the wait that came before it. */
function timelineCard({ job, runs, as_of_s: nowS, gpu_time: time }, listed) {
  const waitedFromS = (run) => runs[runs.indexOf(run) - 1]?.end_s ?? job.submitted_s;
  const lane = (run) => {
    const [endS, link] = [run.end_s ?? nowS, hrefWith({ attempt: run.attempt, worker: "" })];
    const span = (what, fromS, toS, colour) =>
      toS > fromS && { fromS, toS, colour, title: `${what} ${duration(toS - fromS)}` };
    const spans = [
      span("Waited", waitedFromS(run), run.start_s, WAITED),
      span("Ran", run.start_s, endS, RAN),
      span("Lost", endS - (run.lost?.redone_s ?? 0), endS, REDONE),
    ];
    return { label: h("a", { href: link }, `Attempt ${run.attempt}`), spans: spans.filter(Boolean) };
  };
  const key = (colour, text) => h("span", {}, swatch(colour), text);
  return card(
    "Timeline",
    lanes(waitedFromS(listed[0]), listed.at(-1).end_s ?? nowS, listed.map(lane)),
    h(
      "div",
      { class: "row legend muted item" },
      key(WAITED, "Waited"),
      key(RAN, `Ran: ${count(time.kept, "GPU-hour")} kept`),
      key(REDONE, `Lost: ${count(time.redone, "GPU-hour")}`),
    ),
  );
}

function columnsOf({ as_of_s: nowS }, chosen) {
  const pick = (run) =>
    h(
      "a",
      {
        class: "button",
        href: hrefWith({ attempt: run.attempt, worker: "" }),
        "aria-current": run === chosen || undefined,
        "aria-label": `Output of attempt ${run.attempt}`,
      },
      run.attempt,
    );
  const lost = ({ lost: loss }) => (loss?.gpu_hours ? atMost(loss) + number(loss.gpu_hours) : "–");
  return [
    ["Attempt", pick],
    ["Started", (run) => moment(run.start_s), "optional"],
    ["Ran", (run) => duration((run.end_s ?? nowS) - run.start_s), "number"],
    ["On", (run) => `${count(run.gpus, `${run.model} GPU`)} in ${run.clusters.join(", ")}`, "optional"],
    ["End", endOf, "reason"],
    [
      "Checkpoint",
      ({ checkpoint }) =>
        checkpoint ? (checkpoint.step === null ? checkpoint.path : `step ${number(checkpoint.step)}`) : "–",
      "optional",
    ],
    ["GPU-hours lost", lost, "number optional"],
  ];
}

function endOf({ ending, reason, evicted_by: evictor, failed_worker: failed }) {
  return [
    badge(ending?.replace("_", " ") ?? "running"),
    reason && ` ${reason.message}`,
    evictor &&
      evictor.id !== HIDDEN &&
      h("small", {}, "For ", jobLink(evictor.id, evictor.name || evictor.id)),
    failed && h("small", {}, `Worker ${failed.index}, on ${failed.cluster}/${failed.node}`),
  ];
}
