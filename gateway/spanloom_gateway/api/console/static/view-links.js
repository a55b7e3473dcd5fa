// The load on the links: the spine's, and each cluster's own network's. The loads are modelled, not measured.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { isShrunken, linkUse, number, percent } from "./format.js";
import { pageOf, pagedTable } from "./paging.js";
import { bar, empty } from "./parts.js";
import { href } from "./route.js";

const PAGE = 20;
const BUSY = 0.7;
const KINDS = { uplink: "Uplinks", rail: "Rails", global: "Global links", torus: "Torus links" };

const rate = (gbps) => `${number(gbps)} Gb/s`;
const CLUSTER = ["Cluster", (row) => row.cluster];

const SPINE = [
  ["Link", ({ between }) => h("span", { class: "name" }, between.join(" – "))],
  ["Load", (link) => meter(loadOf(link))],
  ["Sent", sentOn, "number"],
  [
    "Reserved",
    (link) =>
      isShrunken(link) ? h("a", { class: "bad", href: href("health") }, linkUse(link)) : linkUse(link),
    "number",
  ],
  ["Outside load", (link) => rate(link.outside_gbps), "number"],
  ["Latency", (link) => `${number(link.latency_us)} µs`, "number"],
];

const LEVELS = [
  ["Links", ({ kind, level }) => h("span", { class: "name" }, `${KINDS[kind]} of each ${level}`)],
  CLUSTER,
  ["Busiest", (level) => meter(level.max_load)],
  ["Mean", (level) => percent(level.mean_load, 1), "number"],
  ["Count", (level) => number(level.links), "number"],
];

const LOADED = [
  ["From", ({ level, path }) => h("span", { class: "name" }, `${level} ${path.join(" / ")}`)],
  ["To", ({ level, to }) => (to ? `${level} ${to.join(" / ")}` : "the level above")],
  CLUSTER,
  ["Load", (link) => meter(link.load)],
  ["Bandwidth", (link) => rate(link.gbps), "number"],
];

export class LinksView {
  element = h("div", { class: "column page" });

  async show({ at }, _, signal) {
    const { spine, clusters } = await get("region", { at }, signal);
    const all = (key) =>
      clusters.flatMap(({ name, network }) =>
        (network?.[key] ?? []).map((row) => ({ ...row, cluster: name })),
      );
    const busiestFirst = (rows, load) => rows.toSorted((one, other) => load(other) - load(one));
    const sections = [
      section("Spine", "spine", SPINE, busiestFirst(spine, loadOf)),
      section("Inside the clusters", "levels", LEVELS, all("levels")),
      section(
        "Loaded links",
        "loaded",
        LOADED,
        busiestFirst(all("loaded"), (link) => link.load),
      ),
    ].filter(Boolean);
    const note = "Modelled from the jobs' traffic. At 100% a link is always busy, and above that jobs queue.";
    const nothing = "The region has no spine link, and no cluster declares a network that can fill.";
    patch(
      this.element,
      h("div", { class: "row" }, h("h1", {}, "Load on the links"), h("span", { class: "muted" }, note)),
      sections.length ? sections : h("div", { class: "card" }, empty(nothing)),
    );
  }
}

function section(title, parameter, columns, rows) {
  const page = pageOf(rows, { parameter, size: PAGE });
  return (
    rows.length > 0 && h("section", { "aria-label": title }, h("h2", {}, title), pagedTable(columns, page))
  );
}

/** Returns the load in a spine link's busier direction. */
function loadOf({ load_gbps: sent, gbps }) {
  return gbps ? Math.max(...sent) / gbps : 0;
}

function sentOn({ between, load_gbps: sent }) {
  if (sent[0] === sent[1]) return `${rate(sent[0])} each way`;
  return between.map((end, at) => h("div", {}, `${rate(sent[at])} from ${end}`));
}

function meter(load) {
  const colour = load > 1 ? "faulty" : load > BUSY ? "leaving" : "running";
  return h(
    "div",
    { class: "meter" },
    bar(1, [[Math.min(load, 1), `var(--${colour})`]]),
    h("span", { class: "number" }, percent(load, 1)),
  );
}
