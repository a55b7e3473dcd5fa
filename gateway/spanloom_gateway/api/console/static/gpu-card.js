// What the region's map says of one GPU: who has it, who is next, and what is wrong with it.
// `gpus` has the `layout`, and the `holders`, `claims` and `conditions` by GPU.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, duration, moment, sentence } from "./format.js";
import { NO_CHOICE } from "./map-address.js";
import { whereIs } from "./map-data.js";
import { conditionLabel } from "./map-paint.js";
import { badge, jobLink, jobLinks } from "./parts.js";
import { hrefWith } from "./route.js";

export const deviceName = ({ gpu, nic }) => (nic ? `NIC ${nic}` : gpu === null ? "Whole node" : `GPU ${gpu}`);

/** Returns the unwell devices by cluster and node. It asks only if the map or the chosen GPU needs them. */
export async function readFaults(maps, { at, node }, signal) {
  if (!node && !maps.some(({ troubles }) => troubles.length)) return new Map();
  const { devices } = await get("health", { at, readings: false }, signal);
  return Map.groupBy(devices, (device) => `${device.cluster} ${device.node}`);
}

export function describeGpu({ layout, holders, claims, conditions }, faults, gpu, nowS) {
  const { cluster, name, first } = layout.nodeOf(gpu);
  const [holding, claim, condition] = [holders[gpu], claims[gpu], conditions[gpu]];
  const own = (faults.get(`${cluster} ${name}`) ?? []).filter((it) => [null, gpu - first].includes(it.gpu));
  const isExplained = own.some(({ health, nic }) => health === condition && !nic);
  return [
    whereIs(layout, gpu),
    holding && describeHolder(holding),
    claim && h("div", {}, "Booked for ", claim.id ? jobLink(claim.id, claim.name) : "another tenant's job"),
    !holding && !claim && !condition && h("div", {}, "Free"),
    condition && !isExplained && h("div", { class: "warning" }, conditionLabel(condition)),
    own.map((device) => describeFault(device, nowS)),
  ];
}

export function gpuCard(gpus, faults, gpu, nowS) {
  const close = h("a", { href: hrefWith(NO_CHOICE) }, "Close");
  return h(
    "section",
    { class: "card", "aria-label": "Chosen GPU" },
    h("div", { class: "spread" }, h("h2", {}, "Chosen GPU"), close),
    describeGpu(gpus, faults, gpu, nowS),
  );
}

function describeHolder({ id, kind, name, state, tenant }) {
  if (!id) return h("div", {}, "Another tenant's");
  return [
    h("div", {}, kind === "slice" && "Slice ", jobLink(id, name), " ", badge(state)),
    h("div", { class: "muted" }, tenant),
  ];
}

function describeFault(device, nowS) {
  const { health, since_s: sinceS, reasons, moved, moved_ids: movedIds } = device;
  const what = device.gpu === null ? `${deviceName(device)} ${health}` : capital(health);
  return h(
    "div",
    { class: "fault" },
    h("b", { class: "bad" }, what),
    sinceS !== null && [
      ` for ${duration(nowS - sinceS)}`,
      h("div", { class: "muted" }, `Since ${moment(sinceS)}`),
    ],
    h("div", {}, reasons.map(sentence).join(" ")),
    moved.length > 0 && h("div", {}, "Moved off it: ", jobLinks(movedIds, moved)),
  );
}
