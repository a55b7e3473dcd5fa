// Chooses each GPU's colour, and counts the GPUs of each for the legend.

import { h } from "./dom.js";
import { number } from "./format.js";
import { swatch } from "./parts.js";
import { series } from "./theme.js";

const RUNNING = ["running", "running-2", "running-3"].map((name) => look("Running", name));
const LOOKS = {
  free: look("Free", "free"),
  starting: look("Starting", "starting"),
  booked: look("Booked for a job", "booked"),
  leaving: look("Checkpointing or stopping", "leaving"),
  slice: look("Idle in a slice", "sliced"),
  hidden: look("Other tenants", "hidden"),
  healthy: look("Healthy", "healthy"),
  throttled: look("Throttled", "throttled"),
  faulty: look("Faulty", "faulty"),
  down: look("Down", "down"),
  drained: look("Drained", "drained"),
  closed: look("Closed by its cluster", "closed"),
  foreign: look("Used outside Spanloom", "foreign"),
};

function look(label, name) {
  return { label, colour: `var(--${name})` };
}

export const conditionLabel = (condition) => LOOKS[condition].label;

/** `lookOf(gpu)` gives a label and a colour, as one object for all the GPUs that share them. */
export function paint(gpus, lookOf) {
  const indices = new Uint16Array(gpus);
  const entries = new Map();
  let last, entry;
  for (let gpu = 0; gpu < gpus; gpu++) {
    const gpuLook = lookOf(gpu);
    if (gpuLook !== last) {
      if (!entries.has(gpuLook)) entries.set(gpuLook, { ...gpuLook, index: entries.size, gpus: 0 });
      [last, entry] = [gpuLook, entries.get(gpuLook)];
    }
    indices[gpu] = entry.index;
    entry.gpus++;
  }
  const colours = [...entries.keys()].map(({ colour }) => colour);
  return { indices, colours, entries: [...entries.values()] };
}

/** Each takes the `holders`, `claims` and `conditions` by GPU, and the tenants' paths, and gives a `lookOf`. */
export const COLOURINGS = {
  use: (gpus) => byHolder(gpus, lookOfUse),
  tenant(gpus, tenants) {
    const looks = new Map(tenants.map((path, at) => [path, { label: path, colour: series(at) }]));
    return byHolder(gpus, (holding) => looks.get(holding.tenant) ?? LOOKS.hidden);
  },
  health:
    ({ conditions }) =>
    (gpu) =>
      LOOKS[conditions[gpu] ?? "healthy"],
};

function byHolder({ holders, claims, conditions }, lookOfHolding) {
  let last, lastLook;
  return (gpu) => {
    const holding = holders[gpu];
    if (!holding && claims[gpu]) return LOOKS.booked;
    if (!holding)
      return conditions[gpu] && conditions[gpu] !== "throttled" ? LOOKS[conditions[gpu]] : LOOKS.free;
    if (holding !== last) [last, lastLook] = [holding, lookOfHolding(holding)];
    return lastLook;
  };
}

/** Running jobs take one of three shades by their ids, so that neighbours can mostly be told apart. */
function lookOfUse({ id, kind, state }) {
  if (!id) return LOOKS.hidden;
  if (state !== "running") return state === "starting" ? LOOKS.starting : LOOKS.leaving;
  if (kind === "slice") return LOOKS.slice;
  return RUNNING[[...id].reduce((total, letter) => total + letter.charCodeAt(0), 0) % RUNNING.length];
}

/** Returns the labels with their counts, the commonest first. */
export function legendOf({ entries }) {
  const totals = [...Map.groupBy(entries, (entry) => entry.label)]
    .map(([label, group]) => ({
      label,
      colour: group[0].colour,
      gpus: group.reduce((total, entry) => total + entry.gpus, 0),
    }))
    .sort((one, other) => other.gpus - one.gpus);
  const item = ({ label, colour, gpus }) =>
    h("span", {}, swatch(colour), `${label} `, h("span", { class: "muted" }, number(gpus)));
  return totals.map(item);
}
