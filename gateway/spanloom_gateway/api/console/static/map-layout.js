// Gives every GPU a cell of one grid. Nodes pack into tiles, tiles into domains and domains into halls,
// which stand in two rows on either side of the spine.

import { sum } from "./format.js";

const ASPECT = 1.55; // of the whole, and of each domain
const MIN_HALL_SIDE = 24;

export class Layout {
  gpus = 0;
  nodes = []; // each with `first`, the index of its GPU 0, and its top left cell
  tiles = []; // grids of equal nodes
  domains = [];
  halls = [];
  #grid;
  #nodeIndices;

  /** Builds the layout from the API's map of each cluster. */
  constructor(maps) {
    const columns = Math.ceil(maps.length / 2);
    const aspect = maps.length === 1 ? ASPECT : (ASPECT * 2.4) / columns;
    const contents = maps.map((map) =>
      pack(
        boxesOf(
          map.groups.filter((group) => group.gpus),
          0,
          map.levels,
        ),
        aspect,
      ),
    );
    const side = Math.max(...contents.map(({ w, h }) => Math.sqrt(w * h)), MIN_HALL_SIDE);
    const boxes = contents.map((content, at) => {
      const wide = { ...content, w: Math.max(content.w, Math.ceil(side * 0.7)) }; // for its heading
      return frame(wide, maps[at].name, Math.ceil(side * 0.03), Math.ceil(side * 0.06 * Math.sqrt(columns)));
    });
    this.#placeHalls(
      [boxes.slice(0, columns), boxes.slice(columns)],
      Math.ceil(side * 0.08),
      Math.ceil(side * 0.27 * Math.sqrt(columns)),
    );
    this.#index();
  }

  /** Returns the index of the GPU in a cell, or -1. */
  gpuAt(x, y) {
    return x < 0 || y < 0 || x >= this.w || y >= this.h
      ? -1
      : this.#grid[Math.floor(y) * this.w + Math.floor(x)];
  }

  cellOf(gpu) {
    return { x: this.cells[gpu] % this.w, y: Math.floor(this.cells[gpu] / this.w), w: 1, h: 1 };
  }

  nodeOf(gpu) {
    return this.nodes[this.#nodeIndices[gpu]];
  }

  /** Returns the nearest GPU in a direction, across any gap; at the edge of the map, the same one. */
  beside(gpu, dx, dy) {
    const from = this.cellOf(gpu);
    for (let ahead = 1; ahead < this.w + this.h; ahead++) {
      for (let aside = 0; aside < ahead; aside = aside > 0 ? -aside : 1 - aside) {
        const found = this.gpuAt(from.x + dx * ahead + dy * aside, from.y + dy * ahead + dx * aside);
        if (found >= 0) return found;
      }
    }
    return gpu;
  }

  /** Returns a cluster's nodes, by name. */
  nodesIn(cluster) {
    return this.halls.find((hall) => hall.name === cluster)?.nodes ?? new Map();
  }

  #placeHalls(rows, gap, corridor) {
    const widths = rows.map((row) => sum(row, (box) => box.w + gap) - gap);
    const [above, below] = rows.map((row) => Math.max(0, ...row.map((box) => box.h)));
    this.w = Math.max(...widths, 1);
    this.h = Math.max(above + (below && corridor + below), 1);
    rows.forEach((row, isBelow) => {
      let x = Math.floor((this.w - widths[isBelow]) / 2);
      for (const box of row) {
        const y = isBelow ? above + corridor : above - box.h;
        const hall = { ...box, x, y, isBelow: Boolean(isBelow), corridor, nodes: new Map() };
        this.halls.push(hall);
        this.#placeChildren(hall, x, y, hall);
        x += box.w + gap;
      }
    });
  }

  #placeChildren(box, left, top, hall) {
    for (const child of box.children) {
      const placed = { ...child, x: left + child.x, y: top + child.y };
      if (child.members) this.#placeTile(placed, hall);
      else {
        this.domains.push(placed);
        this.#placeChildren(child, placed.x, placed.y, hall);
      }
    }
  }

  #placeTile(tile, hall) {
    this.tiles.push(tile);
    tile.nodes = tile.members.map(([name, group], at) => {
      const x = tile.x + (at % tile.columns) * tile.nodeW;
      const y = tile.y + Math.floor(at / tile.columns) * tile.nodeH;
      const node = { name, cluster: hall.name, group, first: this.gpus, x, y, w: tile.nodeW, h: tile.nodeH };
      this.gpus += group.gpus;
      this.nodes.push(node);
      hall.nodes.set(name, node);
      return node;
    });
  }

  #index() {
    this.cells = new Int32Array(this.gpus); // of each GPU, counted row by row
    this.#nodeIndices = new Int32Array(this.gpus);
    this.#grid = new Int32Array(this.w * this.h).fill(-1);
    this.nodes.forEach((node, at) => {
      for (let gpu = 0; gpu < node.group.gpus; gpu++) {
        const cell = (node.y + Math.floor(gpu / node.w)) * this.w + node.x + (gpu % node.w);
        this.cells[node.first + gpu] = cell;
        this.#nodeIndices[node.first + gpu] = at;
        this.#grid[cell] = node.first + gpu;
      }
    });
  }
}

/** Returns the domains at one depth or, below the last level, the tiles. */
function boxesOf(groups, depth, levels) {
  if (depth === levels.length) {
    return [...Map.groupBy(groups, (group) => `${group.gpus} ${group.nvlink_domain}`).values()].map(tileOf);
  }
  const domains = [...Map.groupBy(groups, (group) => group.path[depth])];
  const contents = domains.map(([, members]) => pack(boxesOf(members, depth + 1, levels), ASPECT));
  const side = Math.sqrt(contents.reduce((area, { w, h }) => Math.max(area, w * h), 0));
  const isOneTile = depth === levels.length - 1 && contents.every(({ children }) => children.length === 1);
  const margin = isOneTile ? 0 : Math.ceil(side * 0.025);
  const heading = Math.ceil(side * (isOneTile ? 0.12 : 0.06));
  return contents.map((content, at) => frame(content, `${levels[depth]} ${domains[at][0]}`, margin, heading));
}

function tileOf(groups) {
  const gpus = groups[0].gpus;
  let nodeH = Math.floor(Math.sqrt(gpus));
  while (gpus % nodeH) nodeH--;
  const nodeW = gpus / nodeH;
  const members = groups.flatMap((group) => group.nodes.map((name) => [name, group]));
  const square = Math.sqrt((members.length * nodeH) / nodeW);
  const columns = Math.min(2 ** Math.max(Math.round(Math.log2(square) + 0.01), 0), members.length);
  return {
    members,
    columns,
    nodeW,
    nodeH,
    w: columns * nodeW,
    h: Math.ceil(members.length / columns) * nodeH,
  };
}

function frame(content, name, margin, heading) {
  const children = content.children.map((child) => ({ ...child, x: child.x + margin, y: child.y + heading }));
  return { name, margin, heading, children, w: content.w + 2 * margin, h: content.h + heading + margin };
}

/** Packs boxes on shelves, in order, at the width that comes nearest to the aspect ratio. */
function pack(boxes, aspect) {
  const area = sum(boxes, (box) => box.w * box.h);
  const gap = Math.ceil(Math.sqrt(area / (boxes.length || 1)) * 0.05);
  const tries = [0.8, 1, 1.15, 1.3, 1.5, 1.8].map((stretch) =>
    shelve(boxes, Math.sqrt(area * aspect) * stretch, gap),
  );
  const extent = ({ w, h }) => Math.max(w, h * aspect);
  return tries.reduce((best, other) => (extent(other) < extent(best) ? other : best));
}

function shelve(boxes, width, gap) {
  let [x, y, w, h] = [0, 0, 0, 0];
  const children = boxes.map((box) => {
    if (x && x + box.w > width) [x, y] = [0, h + gap];
    const child = { ...box, x, y };
    [w, h] = [Math.max(w, x + box.w), Math.max(h, y + box.h)];
    x += box.w + gap;
    return child;
  });
  return { children, w, h };
}
