// The region: the map of every GPU, beside the totals of its clusters and its spine.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count, isShrunken, linkUse, nounFor, number, percent, sum } from "./format.js";
import { describeGpu, gpuCard, readFaults } from "./gpu-card.js";
import { GpuMap } from "./map.js";
import { NO_CHOICE, chosenIn } from "./map-address.js";
import { conditionsOf, holdersOf, notesOf, readHardware, readHoldings } from "./map-data.js";
import { COLOURINGS, legendOf, paint } from "./map-paint.js";
import { pageOf } from "./paging.js";
import { badge, bar, card, choices } from "./parts.js";
import { adjust, href, hrefWith } from "./route.js";

export class RegionView {
  #map = new GpuMap();
  #colourings = h("div", { class: "row grow" });
  #finder = h("input", { type: "search", placeholder: "Find a node", "aria-label": "Find a node" });
  #legend = h("div", { class: "row legend", role: "group", "aria-label": "Legend" });
  #side = h("aside", { class: "column" });
  element = h(
    "div",
    { class: "split" },
    h(
      "div",
      { class: "column" },
      h(
        "div",
        { class: "row" },
        this.#colourings,
        h("form", { onsubmit: (event) => this.#find(event) }, this.#finder),
      ),
      this.#map.element,
      this.#legend,
    ),
    this.#side,
  );

  constructor() {
    this.#finder.oninput = () => this.#finder.setCustomValidity("");
  }

  async show(route, nowS, signal) {
    const { at, colour } = route;
    const colouring = Object.hasOwn(COLOURINGS, colour) ? colour : "use";
    const [{ region, maps }, { holdings, claims }, tree] = await Promise.all([
      readHardware(at, signal),
      readHoldings(at, signal),
      colouring === "tenant" ? get("tenants", { at }, signal) : { tenants: [] },
    ]);
    const faults = await readFaults(maps, route, signal);
    this.#map.arrange(maps);
    const { layout } = this.#map;
    const holders = holdersOf(layout, holdings);
    const gpus = {
      layout,
      holders,
      claims: holdersOf(layout, claims),
      conditions: conditionsOf(layout, maps),
    };
    const painting = paint(layout.gpus, COLOURINGS[colouring](gpus, leavesOf(tree.tenants)));
    const jobOn = (gpu) => holders[gpu] ?? gpus.claims[gpu];
    this.#map.show({
      painting,
      notes: notesOf(region),
      links: region.spine,
      describe: (gpu) => describeGpu(gpus, faults, gpu, nowS),
      linkOf: (gpu) => jobOn(gpu)?.id && href("job", { id: jobOn(gpu).id }),
      hasCard: true,
    });
    if (document.activeElement !== this.#finder) {
      this.#finder.value = route.node ?? "";
      this.#finder.setCustomValidity("");
    }
    patch(
      this.#colourings,
      h("span", { class: "muted" }, "Colour by"),
      choices("Colour by", "colour", Object.keys(COLOURINGS), colouring),
    );
    patch(this.#legend, legendOf(painting));
    const chosen = chosenIn(layout, route);
    const spine = pageOf(region.spine, { parameter: "spine", size: 10 });
    patch(
      this.#side,
      chosen >= 0 && gpuCard(gpus, faults, chosen, nowS),
      figures(
        region,
        sum(holders, (holding) => (holding ? 1 : 0)),
      ),
      card("Clusters", region.clusters.map(cluster)),
      region.spine.length > 0 && card("Spine", spine.rows.map(link), spine.pager),
      region.fabric && fabricCard(region.fabric),
    );
  }

  #find(event) {
    event.preventDefault();
    const [text, { nodes }] = [this.#finder.value.trim(), this.#map.layout];
    const node = nodes.find(({ name }) => name === text) ?? nodes.find(({ name }) => name.includes(text));
    if (node) {
      adjust({ cluster: node.cluster, node: node.name, gpu: 0, zoom: "node" });
      return this.#map.focus();
    }
    this.#finder.setCustomValidity("No node with GPUs has that in its name.");
    this.#finder.reportValidity();
  }
}

function leavesOf(tenants) {
  return tenants.flatMap(({ path, children }) => (children.length ? leavesOf(children) : [path]));
}

function cluster({ name, state, pools }) {
  const heading = h(
    "div",
    { class: "spread" },
    h("a", { class: "name", href: hrefWith({ ...NO_CHOICE, cluster: name, zoom: "cluster" }) }, name),
    state !== "ready" && badge(state),
  );
  return h("div", { class: "item" }, heading, pools.map(pool));
}

function figures({ clusters, jobs }, held) {
  const pools = clusters.flatMap((cluster) => cluster.pools);
  const gpus = sum(pools, (item) => item.gpus);
  const counted = (amount, noun, state, link) =>
    h("a", { href: link }, h("strong", {}, number(amount)), `${nounFor(amount, noun)} ${state}`);
  const unwell = sum(pools, (item) => item.unhealthy_gpus);
  return h(
    "section",
    { class: "card figures" },
    h("div", {}, h("strong", {}, percent(held, gpus)), `held, of ${count(gpus, "GPU")}`),
    counted(unwell, "GPU", "unwell", href("health")),
    counted(jobs.running ?? 0, "job", "running", href("jobs", { stage: "placed" })),
    counted(jobs.queued ?? 0, "job", "waiting", href("queue")),
  );
}

function pool({ model, nodes, gpus, free_gpus: free, largest_job: largest }) {
  if (!gpus) return h("div", {}, h("small", {}, count(nodes, "CPU node")));
  const fits = Object.entries(largest).map(([level, size]) => `${number(size)} in one ${level}`);
  return h(
    "div",
    { title: `The largest job that could start: ${fits.join(", ")}` },
    h("small", { class: "spread" }, h("span", {}, model), `${number(free)} of ${number(gpus)} free`),
    bar(gpus, [[gpus - free, "var(--running)"]]),
  );
}

function fabricCard({ switches, failure, partition_keys: keys }) {
  const pair = ([between, circuits]) => {
    const pending = circuits.filter(({ confirmed }) => !confirmed).length;
    return h(
      "small",
      { class: "spread" },
      h("span", {}, between),
      count(circuits.length, "circuit"),
      pending > 0 && `, ${number(pending)} pending`,
    );
  };
  const item = ({ name, ports, free_ports: freePorts, circuits }) => {
    const [all, free] = [ports, freePorts].map((byEnd) => sum(Object.values(byEnd), Number));
    return h(
      "div",
      { class: "item" },
      h(
        "div",
        { class: "spread" },
        name,
        h("small", { class: "number" }, `${number(free)} of ${count(all, "port")} free`),
      ),
      bar(all, [[all - free, "var(--running)"]]),
      [...Map.groupBy(circuits, ({ between }) => between.join(" – "))].map(pair),
    );
  };
  return card(
    "Circuits and partitions",
    failure && h("p", { class: "warning" }, `The fabric driver failed: ${failure}`),
    switches.map(item),
    h("div", { class: "item" }, h("small", {}, `${count(keys, "partition key")} in use`)),
  );
}

function link(view) {
  return h(
    "div",
    { class: "item" },
    h(
      "div",
      { class: "spread" },
      h("a", { href: href("links") }, view.between.join(" – ")),
      h("small", { class: isShrunken(view) ? "number bad" : "number" }, linkUse(view)),
    ),
    bar(view.gbps, [[Math.min(view.reserved_gbps, view.gbps), "var(--running)"]]),
  );
}
