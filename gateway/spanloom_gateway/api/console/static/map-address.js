// The map's part of the address: the chosen `cluster`, `node` and `gpu`, and the `zoom`.
// A zoom is `node`, `cluster`, or the camera's sight. Without one, the map shows its home.

import { href } from "./route.js";

export const NO_CHOICE = { cluster: "", node: "", gpu: "" };

/** Returns a link to the region's map, close up on a node and one of its GPUs. */
export const nodeHref = (cluster, node, gpu, colour = "health") =>
  href("region", { colour, cluster, node, gpu, zoom: "node" });

/** Returns the index of the GPU that a route names, or -1. A node alone stands for its first. */
export function chosenIn(layout, route) {
  const [node, gpu] = [layout.nodesIn(route.cluster).get(route.node), Number(route.gpu ?? 0)];
  return node && Number.isInteger(gpu) && gpu >= 0 && gpu < node.group.gpus ? node.first + gpu : -1;
}

export function choiceOf(layout, gpu) {
  if (gpu < 0) return NO_CHOICE;
  const { cluster, name, first } = layout.nodeOf(gpu);
  return { cluster, node: name, gpu: gpu - first };
}

export const zoomOf = (camera) => camera.sight.map((cells) => Number(cells.toFixed(2))).join("_");

/** Points the camera as a route says, or else at `home`. */
export function aim(camera, layout, { zoom = "", cluster, node }, home) {
  const sight = zoom.split("_").map(Number);
  if (sight.length === 4 && sight.every(Number.isFinite) && sight[2] > 0 && sight[3] > 0)
    camera.sight = sight;
  else if (zoom === "node") camera.fit(layout.nodesIn(cluster).get(node) ?? home);
  else if (zoom === "cluster") camera.fit(layout.halls.find(({ name }) => name === cluster) ?? home);
  else camera.fit(home);
}
