// The region: the map of every GPU, beside the totals of its clusters and its spine.

import { get, list } from "./api.js";
import { h, patch } from "./dom.js";
import { count, linkUse, number, percent, sum } from "./format.js";
import { GpuMap } from "./map.js";
import { conditionsOf, holdersOf, notesOf, readHardware, whereIs } from "./map-data.js";
import { COLOURINGS, conditionLabel, legendOf, paint } from "./map-paint.js";
import { badge, bar, card, choices } from "./parts.js";
import { href } from "./route.js";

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

  async show({ at, colour }, _, signal) {
    const colouring = Object.hasOwn(COLOURINGS, colour) ? colour : "use";
    const [{ region, maps }, holdings, tree] = await Promise.all([
      readHardware(at, signal),
      list("holdings", "holdings", { at }, signal),
      colouring === "tenant" ? get("tenants", { at }, signal) : { tenants: [] },
    ]);
    this.#map.arrange(maps);
    const { layout } = this.#map;
    const [holders, conditions] = [holdersOf(layout, holdings.rows), conditionsOf(layout, maps)];
    const painting = paint(layout.gpus, COLOURINGS[colouring](holders, conditions, leavesOf(tree.tenants)));
    this.#map.show({
      painting,
      notes: notesOf(region),
      links: region.spine,
      describe: (gpu) => [whereIs(layout, gpu), describeUse(holders[gpu], conditions[gpu])],
      linkOf: (gpu) => holders[gpu]?.id && href("job", { id: holders[gpu].id }),
    });
    patch(
      this.#colourings,
      h("span", { class: "muted" }, "Colour by"),
      choices("Colour by", "colour", Object.keys(COLOURINGS), colouring),
    );
    patch(this.#legend, legendOf(painting));
    patch(
      this.#side,
      figures(
        region,
        sum(holders, (holding) => (holding ? 1 : 0)),
      ),
      card(
        "Clusters",
        region.clusters.map((cluster) => this.#cluster(cluster)),
      ),
      region.spine.length > 0 && card("Spine", region.spine.map(link)),
      region.fabric && fabricCard(region.fabric),
    );
  }

  #cluster({ name, state, pools }) {
    const zoom = () => this.#map.focusOn(this.#map.layout.halls.find((hall) => hall.name === name));
    const heading = h(
      "div",
      { class: "spread" },
      h("button", { class: "link", onclick: zoom }, name),
      state !== "ready" && badge(state),
    );
    return h("div", { class: "item" }, heading, pools.map(pool));
  }

  #find(event) {
    event.preventDefault();
    const [text, { nodes }] = [this.#finder.value.trim(), this.#map.layout];
    const node = nodes.find(({ name }) => name === text) ?? nodes.find(({ name }) => name.includes(text));
    if (node) return this.#map.focusOn(node, node.first);
    this.#finder.setCustomValidity("No node with GPUs has that in its name.");
    this.#finder.reportValidity();
  }
}

function leavesOf(tenants) {
  return tenants.flatMap(({ path, children }) => (children.length ? leavesOf(children) : [path]));
}

function describeUse(holding, condition) {
  const warning = condition && h("div", {}, conditionLabel(condition));
  if (!holding) return warning || h("div", {}, "Free");
  if (!holding.id) return [warning, h("div", {}, "Another tenant's")];
  const kind = holding.kind === "slice" && "Slice ";
  return [
    warning,
    h("div", {}, kind, h("b", {}, holding.name), " ", badge(holding.state)),
    h("div", { class: "muted" }, holding.tenant),
  ];
}

function figures({ clusters, jobs }, held) {
  const pools = clusters.flatMap((cluster) => cluster.pools);
  const gpus = sum(pools, (item) => item.gpus);
  const figure = (value, label, link) => h(link ? "a" : "div", { href: link }, h("strong", {}, value), label);
  return h(
    "section",
    { class: "card figures" },
    figure(percent(held, gpus), `held, of ${count(gpus, "GPU")}`),
    figure(
      number(sum(pools, (item) => item.unhealthy_gpus)),
      "GPUs unwell",
      href("region", { colour: "health" }),
    ),
    figure(number(jobs.running ?? 0), "jobs running", href("jobs", { stage: "placed" })),
    figure(number(jobs.queued ?? 0), "jobs waiting", href("queue")),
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
      pending > 0 && `, ${pending} pending`,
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
    h("div", { class: "spread" }, view.between.join(" – "), h("small", { class: "number" }, linkUse(view))),
    bar(view.gbps, [[Math.min(view.reserved_gbps, view.gbps), "var(--running)"]]),
  );
}
