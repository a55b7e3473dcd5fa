// All that is unwell: clusters, links, devices, repeat offenders, stalled jobs and sources of readings.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { bandwidth, count, moment, number, sentence, sum } from "./format.js";
import { deviceName } from "./gpu-card.js";
import { nodeHref } from "./map-address.js";
import { pageOf, pagedTable } from "./paging.js";
import { age, badge, empty, jobLink, jobLinks, reasonOf } from "./parts.js";
import { href } from "./route.js";

const PAGE = 25;

const NODE = [
  "Node",
  ({ cluster, node, gpu }) => h("a", { class: "name", href: nodeHref(cluster, node, gpu) }, node),
];
const CLUSTER = ["Cluster", ({ cluster }) => cluster];
const JOBS = ["Jobs on it", ({ job_ids: ids, jobs }) => jobLinks(ids, jobs)];
const WHY = ["Why", ({ reasons }) => reasons.join("; "), "reason"];
const since = (nowS) => ["For", ({ since_s: sinceS }) => age(sinceS, nowS), "number"];

export class HealthView {
  element = h("div", { class: "column page" });

  async show({ at }, nowS, signal) {
    const [health, region] = await Promise.all([
      get("health", { at }, signal),
      get("region", { at }, signal),
    ]);
    const { devices, omitted } = health;
    const failing = health.sources.filter((source) => source.failing || source.unmatched);
    const sections = [
      section("Clusters", "clusters", CLUSTERS, clusterTroubles(region, health.unanswered)),
      section("Spine links", "links", linkColumns(nowS), health.links),
      section("Nodes, GPUs and NICs", "devices", deviceColumns(nowS), devices, devices.length + omitted),
      section("Stalled jobs", "stalled", STALLED, health.stalled),
      section("Repeat offenders", "offenders", offenderColumns(nowS), health.offenders),
      section("Sources of readings", "sources", SOURCES, failing),
    ].filter(Boolean);
    const note = at === undefined ? "All that is unwell, and the jobs that it touches." : PAST_NOTE;
    patch(
      this.element,
      h("div", { class: "row" }, h("h1", {}, "Health"), h("span", { class: "muted" }, note)),
      region.trouble && h("div", { class: "card warning" }, sentence(region.trouble.message)),
      sections.length ? sections : h("div", { class: "card" }, empty("Nothing is known to be unwell.")),
    );
  }
}

const PAST_NOTE = "What the log knew then. Live readings are not kept.";

const CLUSTERS = [CLUSTER, ["State", ({ state }) => badge(state)], WHY];

const STALLED = [
  ["Job", (job) => jobLink(job.id, job.name)],
  ["Tenant", (job) => job.tenant],
  ["GPUs", (job) => number(job.gpus), "number"],
  ["Why", (job) => reasonOf(job.reason), "reason"],
];

const SOURCES = [
  ["Source", (source) => source.name],
  CLUSTER,
  ["Failed reads", (source) => number(sum(Object.values(source.failures), Number)), "number"],
  ["Of no node", (source) => number(source.unmatched), "number"],
  ["Last error", (source) => source.last_error, "reason"],
];

function section(title, parameter, columns, rows, total = rows.length) {
  if (!total) return null;
  return h(
    "section",
    { "aria-label": title },
    h("h2", {}, `${title} · ${number(total)}`),
    pagedTable(columns, pageOf(rows, { parameter, size: PAGE, total })),
  );
}

function clusterTroubles({ clusters, fabric }, unanswered) {
  const rowOf = ({ name, state, closed }) => ({
    cluster: name,
    state,
    reasons: [
      state === "silent" && "nothing is heard from its edge",
      state === "unreported" && "its edge has yet to report",
      state === "ready" && unanswered.includes(name) && "its edge did not give its readings",
      ...closed.map((nodes) => `no new work on ${count(nodes.count, "node")}: ${nodes.reason}`),
    ].filter(Boolean),
  });
  const driver = fabric?.failure
    ? [{ cluster: "Fabric driver", state: "failed", reasons: [fabric.failure] }]
    : [];
  return [...clusters.map(rowOf).filter(({ reasons }) => reasons.length), ...driver];
}

function linkColumns(nowS) {
  return [
    ["Link", ({ between }) => h("a", { class: "name", href: href("links") }, between.join(" – "))],
    ["Usable", (link) => bandwidth(link.usable_gbps, link.gbps), "number"],
    ["Reserved", (link) => bandwidth(link.reserved_gbps, link.usable_gbps), "number"],
    ...[since(nowS), WHY, JOBS],
  ];
}

function deviceColumns(nowS) {
  return [
    ...[NODE, CLUSTER, ["Device", deviceName], ["Health", ({ health }) => badge(health)]],
    ...[since(nowS), WHY, JOBS, ["Moved off it", ({ moved_ids: ids, moved }) => jobLinks(ids, moved)]],
  ];
}

function offenderColumns(nowS) {
  const failure = ({ cause, job, name, at_s: atS }) =>
    h(
      "div",
      {},
      `A ${cause} in `,
      job ? jobLink(job, name) : "another tenant's job",
      ", ",
      age(atS, nowS, " ago"),
    );
  return [
    ...[NODE, CLUSTER, ["Standing", ({ standing }) => badge(standing)]],
    ["Failures", ({ failures }) => failures.toReversed().map(failure)],
    ["Judged again", ({ review_s: reviewS }) => reviewS !== null && moment(reviewS), "number"],
  ];
}
