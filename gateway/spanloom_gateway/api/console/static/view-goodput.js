// The front page: where GPU time went, over time and by tenant, with the largest losses and their causes.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, count, moment, number, percent, sum } from "./format.js";
import { pageOf } from "./paging.js";
import { bar, card, choices, empty, jobLink, swatch, table, tenantFilter } from "./parts.js";
import { atMost } from "./price.js";
import { href, hrefWith } from "./route.js";
import { axis } from "./spans.js";

const PERIODS = { hour: "Last hour", day: "Last day", month: "Last 30 days" };
const PARTS = [
  ["kept", "Kept", "var(--running)"],
  ["redone", "Redone", "var(--faulty)"],
  ["overhead", "Saving and restarting", "var(--leaving)"],
  ["idle_while_jobs_wait", "Idle while jobs wait", "var(--hidden)"],
];
const [, REDONE, OVERHEAD, IDLE] = PARTS.map(([, , colour]) => colour);
const MIN_COLUMNS = 12; // so that a young region's first steps are not as wide as the page
const [FRESH_MS, STALE_MS] = [3000, 30_000];

const wholeOf = (time) => sum(PARTS, ([key]) => time[key]);
const goodputOf = ({ goodput }) => (goodput === null ? "–" : percent(goodput, 1));
const causeName = (cause) => capital(cause.replace("_", " "));

export class GoodputView {
  element = h("div", { class: "column page" });
  #timer = null;
  #last = {}; // the route that is shown, and when it was read

  async show(route, _, signal) {
    // A busy log moves on many times a second, which changes little here.
    const asked = JSON.stringify(route);
    const freshForMs = this.#last.asked === asked ? this.#last.atMs + FRESH_MS - performance.now() : 0;
    if (freshForMs > 0) return this.#reloadIn(freshForMs);
    this.#last = {};
    const { at, tenant } = route;
    const period = Object.hasOwn(PERIODS, route.period) ? route.period : undefined;
    const history = await get("gpu-time/history", { at, period, tenant }, signal);
    patch(
      this.element,
      h(
        "div",
        { class: "row" },
        h("h1", { class: "grow" }, "Where did our GPU time go?"),
        tenantFilter(tenant),
        choices("Period", "period", Object.keys(PERIODS), history.period, (name) => PERIODS[name]),
      ),
      history.total.goodput === null
        ? h(
            "div",
            { class: "card" },
            empty([
              "No job held or waited for a GPU in this period. ",
              h("a", { href: href("region") }, "See the region."),
            ]),
          )
        : [
            tiles(history.total),
            chartCard(history),
            tenantsCard(history.tenants),
            h("div", { class: "pair" }, lossesCard(history.losses), causesCard(history.total)),
          ],
    );
    this.#last = { asked, atMs: performance.now() };
    if (at === undefined) this.#reloadIn(STALE_MS); // GPU time passes even while the log stands still
  }

  #reloadIn(ms) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.element.isConnected && dispatchEvent(new Event("stale")), ms);
  }
}

function tiles(total) {
  const tile = (label, figure, note) =>
    h("div", { class: "card" }, h("div", {}, label), h("strong", {}, figure), note);
  const whole = wholeOf(total);
  return h(
    "div",
    { class: "tiles" },
    tile("Goodput", goodputOf(total), `of ${count(whole, "GPU-hour")}`),
    PARTS.map(([key, label, colour]) =>
      tile([swatch(colour), label], number(total[key]), `GPU-hours · ${percent(total[key], whole)}`),
    ),
  );
}

/** Each column is a step's mean number of GPUs, so that a step which is still going on is not shorter. */
function chartCard({ steps, step_s: stepS }) {
  const meanOf = (step, hours) => (hours * 3600) / (step.to_s - step.from_s || 1);
  const top = Math.ceil(Math.max(...steps.map((step) => meanOf(step, wholeOf(step.time)) - 0.01), 1) / 2) * 2;
  const column = (step) => {
    const lines = PARTS.map(([key, label]) => `${label}: ${count(step.time[key], "GPU-hour")}`);
    const title = [`From ${moment(step.from_s)}`, `Goodput: ${goodputOf(step.time)}`, ...lines].join("\n");
    const fill = ([key, , colour]) =>
      h("span", { "--share": `${(100 * meanOf(step, step.time[key])) / top}%`, "--colour": colour });
    return h("div", { role: "img", title, "aria-label": title }, PARTS.map(fill));
  };
  const dot = ({ time }) =>
    h(
      "div",
      {},
      time.goodput !== null && h("i", { title: goodputOf(time), "--share": `${100 * time.goodput}%` }),
    );
  const columns = Math.max(steps.length, MIN_COLUMNS);
  const fromS = Math.floor(steps[0].from_s / stepS) * stepS;
  const scale = (...labels) =>
    h(
      "div",
      { class: "scale" },
      labels.map((label) => h("span", {}, label)),
    );
  return h(
    "section",
    { class: "card chart", "--columns": columns },
    h("h2", {}, "Goodput"),
    scale("100%", "0%"),
    h("div", { class: "plot dots" }, steps.map(dot)),
    h("h2", {}, "GPUs, on average"),
    scale(number(top), number(top / 2), number(0)),
    h("div", { class: "plot stacks" }, steps.map(column)),
    h("span", {}),
    axis(fromS, fromS + columns * stepS),
  );
}

function lossesCard(losses) {
  const lost = (loss) => atMost(loss) + number(loss.redone + loss.overhead);
  const columns = [
    ["Job", (loss) => jobLink(loss.id, loss.name)],
    ["Tenant", (loss) => loss.tenant, "optional"],
    ["Cause", (loss) => h("a", { href: href("runs", { id: loss.id }) }, causeName(loss.cause))],
    ["GPU-hours", lost, "number"],
  ];
  return card(
    "Largest losses",
    losses.length
      ? table(columns, losses)
      : h("p", { class: "muted" }, "No run that ended in this period lost any work."),
  );
}

function causesCard({ redone_by: redone, overhead_by: overhead, idle_while_jobs_wait: idle, unreported }) {
  const fillsOf = (cause) => [
    [redone[cause] ?? 0, REDONE],
    [overhead[cause] ?? 0, OVERHEAD],
  ];
  const causes = Object.keys({ ...redone, ...overhead })
    .map((cause) => [causeName(cause), fillsOf(cause)])
    .concat([["Idle while jobs wait", [[idle, IDLE]]]])
    .map(([name, fills]) => ({ name, fills, hours: sum(fills, ([amount]) => amount) }))
    .filter(({ hours }) => hours > 0)
    .sort((one, other) => other.hours - one.hours);
  const item = ({ name, fills, hours }) =>
    h(
      "div",
      { class: "item" },
      h("div", { class: "spread" }, name, h("small", { class: "number" }, count(hours, "GPU-hour"))),
      bar(causes[0].hours, fills),
    );
  const note = `Of what was redone, ${number(unreported)} is an upper bound: a job that reports no checkpoints may have saved unseen.`;
  return card(
    "Losses by cause",
    causes.length ? causes.map(item) : h("p", { class: "muted" }, "None."),
    unreported > 0 && h("p", { class: "muted footnote" }, note),
  );
}

function tenantsCard(tenants) {
  const all = Object.entries(tenants).filter(([, time]) => time.goodput !== null);
  const scale = Math.max(...all.map(([, time]) => wholeOf(time)));
  const { rows, pager } = pageOf(all, { size: 12 });
  const columns = [
    ["Tenant", ([path]) => h("a", { href: hrefWith({ tenant: path, page: "" }) }, path)],
    ["Goodput", ([, time]) => goodputOf(time), "number"],
    [
      "GPU-hours",
      ([, time]) =>
        bar(
          scale,
          PARTS.map(([key, , colour]) => [time[key], colour]),
        ),
      "share",
    ],
    ...PARTS.map(([key, label]) => [label, ([, time]) => number(time[key]), "number optional"]),
  ];
  return card("By tenant", table(columns, rows), pager);
}
