// Colours a run's ranks on the map by their parallel groups.

import { h } from "./dom.js";
import { number } from "./format.js";
import { swatch } from "./parts.js";
import { series } from "./theme.js";

const MAX_SHADES = 64;
const MAX_IN_LEGEND = 10;
const OUTSIDE = { label: "", colour: "var(--free)" };
const INSIDE = { label: "", colour: "var(--running)" };
const GROUPS = Array.from({ length: 10 }, (_, at) => ({ label: "", colour: series(at) }));

/** Returns each GPU's rank in the run, or -1. Ranks run through the workers in order. */
export function ranksOf(layout, run) {
  const ranks = new Int32Array(layout.gpus).fill(-1);
  let rank = 0;
  for (const worker of run.workers) {
    const node = layout.nodesIn(worker.cluster).get(worker.node);
    for (const gpu of worker.gpus) {
      if (node && gpu < node.group.gpus) ranks[node.first + gpu] = rank;
      rank++;
    }
  }
  return ranks;
}

/** Returns the dimensions that have more than one rank, each with its stride in ranks. */
export function axesOf(sizes) {
  let stride = 1;
  const axes = sizes.map(([name, size]) => ({ name, size, stride: (stride *= size) / size }));
  return axes.filter(({ size }) => size > 1);
}

export const indexOf = (rank, { size, stride }) => Math.floor(rank / stride) % size;

/** A group is the ranks that differ only along its axis. */
const groupOf = (rank, { size, stride }) => Math.floor(rank / (stride * size)) * stride + (rank % stride);

/** Returns a `lookOf` for `paint`, and a legend. `by` is `index` or `group`. */
export function colouringOf(ranks, axis, by) {
  const only = (lookOfRank) => (gpu) => (ranks[gpu] < 0 ? OUTSIDE : lookOfRank(ranks[gpu]));
  if (!axis) return { lookOf: only(() => INSIDE), legend: h("span", {}, swatch(INSIDE.colour), "Its GPUs") };
  if (by === "group") {
    const legend = `The ${number(axis.size)} ranks of a ${axis.name} group share a colour. Colours repeat.`;
    return { lookOf: only((rank) => GROUPS[groupOf(rank, axis) % GROUPS.length]), legend };
  }
  const count = Math.min(axis.size, MAX_SHADES);
  const shades = Array.from({ length: count }, (_, at) => ({ label: "", colour: shade(at / (count - 1)) }));
  const lookOfIndex = (index) => shades[Math.floor((index * count) / axis.size)];
  const listed = Math.min(axis.size, MAX_IN_LEGEND);
  const indices = Array.from({ length: listed }, (_, at) =>
    Math.round((at * (axis.size - 1)) / (listed - 1)),
  );
  return {
    lookOf: only((rank) => lookOfIndex(indexOf(rank, axis))),
    legend: [
      `Index in its ${axis.name} group`,
      indices.map((index) => h("span", {}, swatch(lookOfIndex(index).colour), number(index))),
    ],
  };
}

/** Returns a colour from violet to amber. It also grows lighter, so that the order shows without hue. */
function shade(share) {
  return `oklch(${0.5 + 0.32 * share} 0.16 ${290 - 210 * share})`;
}

/** Returns the box around a run's halls if it has several, and else around its nodes. */
export function boundsOf(layout, run) {
  const halls = layout.halls.filter(({ name }) => run.workers.some(({ cluster }) => cluster === name));
  const boxes =
    halls.length > 1
      ? halls
      : run.workers.flatMap(({ cluster, node }) => layout.nodesIn(cluster).get(node) ?? []);
  if (!boxes.length) return null;
  const minimum = (edgeOf) => boxes.reduce((edge, box) => Math.min(edge, edgeOf(box)), Infinity);
  const margin = halls.length > 1 ? 0 : 6;
  const [x, y] = [minimum((box) => box.x) - margin, minimum((box) => box.y) - margin];
  return {
    x,
    y,
    w: margin - minimum((box) => -box.x - box.w) - x,
    h: margin - minimum((box) => -box.y - box.h) - y,
  };
}
