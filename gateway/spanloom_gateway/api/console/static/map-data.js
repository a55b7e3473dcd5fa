// Reads what the map shows, and indexes it by GPU.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, percent, sum } from "./format.js";

export async function readHardware(at, signal) {
  const region = await get("region", { at }, signal);
  const maps = await Promise.all(
    region.clusters.map(({ name }) => get(`clusters/${name}/map`, { at }, signal)),
  );
  return { region, maps };
}

/** Reads every page of who holds which GPUs, and of the claims that wait for some. */
export async function readHoldings(at, signal) {
  const pages = [];
  do pages.push(await get("holdings", { at, cursor: pages.at(-1)?.next }, signal));
  while (pages.at(-1).next !== null);
  return { holdings: pages.flatMap((page) => page.holdings), claims: pages.flatMap((page) => page.claims) };
}

/** Returns each GPU's holding, if any. A job in a slice is listed after the slice, and so replaces it. */
export function holdersOf(layout, holdings) {
  const holders = new Array(layout.gpus).fill(null);
  for (const holding of holdings) {
    for (const part of holding.parts) {
      const nodes = layout.nodesIn(part.cluster);
      part.nodes.forEach((name, worker) =>
        mark(holders, nodes.get(name), holding.gpu_sets[part.gpu_sets[worker]], holding),
      );
    }
  }
  return holders;
}

/** Returns each GPU's most severe condition, if any. */
export function conditionsOf(layout, maps) {
  const conditions = new Array(layout.gpus).fill(null);
  for (const { name, troubles } of maps) {
    const nodes = layout.nodesIn(name);
    for (const { node, gpus, condition } of troubles) mark(conditions, nodes.get(node), gpus, condition);
  }
  return conditions;
}

/** Sets these of a node's GPUs, or all. A node may have left the inventory, or shrunk, under a job. */
function mark(byGpu, node, gpus, value) {
  if (!node) return;
  if (!gpus) byGpu.fill(value, node.first, node.first + node.group.gpus);
  else for (const gpu of gpus) if (gpu < node.group.gpus) byGpu[node.first + gpu] = value;
}

/** Returns the note for each hall's heading. */
export function notesOf(region) {
  const noteOf = ({ state, pools }) => {
    const gpus = sum(pools, (pool) => pool.gpus);
    const free = percent(
      sum(pools, (pool) => pool.free_gpus),
      gpus,
    );
    if (state !== "ready") return { text: state, isAlarm: true };
    return { text: gpus ? `${count(gpus, "GPU")} · ${free} free` : "no GPUs" };
  };
  return new Map(region.clusters.map((cluster) => [cluster.name, noteOf(cluster)]));
}

/** Returns the tooltip lines that give a GPU's location. */
export function whereIs(layout, gpu) {
  const { name, cluster, first, group } = layout.nodeOf(gpu);
  const domain = group.nvlink_domain && ` · NVLink domain ${group.nvlink_domain}`;
  return [
    h("div", {}, h("b", {}, name), ` · GPU ${gpu - first} · ${group.model}`),
    h("div", { class: "muted" }, [cluster, ...group.path].join(" / "), domain),
  ];
}
