// Draws one frame. The GPUs are one scaled bitmap with lines ruled over it, so the work follows the size of
// the screen and not that of the region.

import { isShrunken, linkUse } from "./format.js";
import { resolve } from "./theme.js";

// The sizes of a cell, in pixels, from which each detail is drawn.
const NODE_LINES_FROM = 3;
const GPU_LINES_FROM = 6.5;
const NAMES_FROM = 28;
const NAME_HEIGHT = 17;
const MIN_LABELLED_REACH = 18;
const MIN_FONT = 8;
const MAX_LINK_LABELS = 8;

const themed = (name) => resolve(`var(--${name})`).css;

/** A scene has a `layout`, a `bitmap` with a pixel for each cell, `notes` on halls and `links`. */
export function draw(context, camera, scene) {
  const pen = new Pen(context, camera);
  const { layout, hovered, chosen } = scene;
  context.fillStyle = themed("page");
  context.fillRect(0, 0, camera.width, camera.height);
  const curves = curvesOf(layout.halls, scene.links, camera);
  for (const curve of curves) pen.link(curve);
  const halls = layout.halls.filter((hall) => camera.sees(hall));
  for (const hall of halls) pen.outline(hall, 8, themed("line"), themed("card"));
  context.imageSmoothingEnabled = camera.scale * devicePixelRatio < 1;
  const tiles = camera.scale < NODE_LINES_FROM ? [] : layout.tiles.filter((tile) => camera.sees(tile));
  if (camera.scale >= NAMES_FROM) {
    for (const node of tiles.flatMap((tile) => tile.nodes))
      if (camera.sees(node)) pen.node(node, scene.bitmap);
  } else {
    context.drawImage(scene.bitmap, ...camera.rectOf({ x: 0, y: 0, w: layout.w, h: layout.h }));
    for (const tile of tiles) pen.tile(tile);
  }
  for (const domain of layout.domains) if (camera.sees(domain)) pen.domain(domain);
  for (const hall of halls) pen.heading(hall, scene.notes.get(hall.name));
  if (curves.length <= MAX_LINK_LABELS) for (const curve of curves) pen.linkLabel(curve);
  for (const gpu of [hovered, chosen]) if (gpu >= 0) pen.cursor(layout.nodeOf(gpu), layout.cellOf(gpu));
}

/** Each link leaves a hall's inner edge at a port of its own, in the order that crosses the fewest others. */
function curvesOf(halls, links, camera) {
  const byName = new Map(halls.map((hall) => [hall.name, hall]));
  const known = links.filter((link) => link.between.every((name) => byName.has(name)));
  const peerOf = (link, hall) => byName.get(link.between.find((name) => name !== hall.name));
  const bearing = (hall, peer) => (peer.isBelow === hall.isBelow ? 1e9 / (peer.x - hall.x) : peer.x);
  const port = (link, hall) => {
    const hallLinks = known.filter((other) => other.between.includes(hall.name));
    const place = hallLinks.filter(
      (other) => bearing(hall, peerOf(other, hall)) < bearing(hall, peerOf(link, hall)),
    ).length;
    const [x, y, w, h] = camera.rectOf(hall);
    const reach = hall.corridor * camera.scale * (peerOf(link, hall).isBelow === hall.isBelow ? 0.36 : 0.55);
    return {
      x: x + (w * (place + 1)) / (hallLinks.length + 1),
      y: hall.isBelow ? y : y + h,
      reach: hall.isBelow ? -reach : reach,
    };
  };
  const maxGbps = Math.max(...known.map((link) => link.gbps), 1);
  return known.map((link) => {
    const [from, to] = link.between.map((name) => port(link, byName.get(name)));
    return { link, from, to, width: 2 + Math.min(20 / known.length, 7) * Math.sqrt(link.gbps / maxGbps) };
  });
}

class Pen {
  #context;
  #camera;
  #family = getComputedStyle(document.body).fontFamily;

  constructor(context, camera) {
    this.#context = context;
    this.#camera = camera;
  }

  outline(box, radius, stroke, fill = null) {
    this.#rounded(this.#camera.rectOf(box), radius, stroke, fill, 1);
  }

  link({ link, from, to, width }) {
    const context = this.#context;
    context.beginPath();
    context.moveTo(from.x, from.y);
    context.bezierCurveTo(from.x, from.y + from.reach, to.x, to.y + to.reach, to.x, to.y);
    context.setLineDash(isShrunken(link) ? [5, 5] : []);
    this.#stroke(themed(isShrunken(link) ? "faulty" : "wire"), width);
    context.setLineDash([]);
    if (link.gbps && link.reserved_gbps) {
      this.#stroke(themed("running"), Math.max(width * Math.min(link.reserved_gbps / link.gbps, 1), 1.5));
    }
  }

  linkLabel({ link, from, to }) {
    if (Math.abs(from.reach) < MIN_LABELLED_REACH) return;
    const [x, y] = [(from.x + to.x) / 2, (from.y + to.y) / 2 + (3 * (from.reach + to.reach)) / 8];
    this.#context.font = `11px ${this.#family}`;
    const width = this.#context.measureText(linkUse(link)).width + 16;
    this.#rounded([x - width / 2, y - 10, width, 20], 10, themed("line"), themed("card"), 1);
    this.#text(linkUse(link), x, y, "11px", themed(isShrunken(link) ? "bad" : "text"), "center");
  }

  heading(hall, { text, isAlarm }) {
    const [x, y, w] = this.#camera.rectOf(hall);
    const [band, inset] = [hall.heading * this.#camera.scale, Math.max(hall.margin * this.#camera.scale, 4)];
    const size = Math.min(Math.max(band * 0.55, MIN_FONT), 15);
    const maxLetters = Math.max(Math.floor((w - 2 * inset) / (size * 0.62)), 2);
    const name = hall.name.length > maxLetters ? `${hall.name.slice(0, maxLetters - 1)}…` : hall.name;
    const taken = this.#text(name, x + inset, y + band / 2, `600 ${size}px`, themed("text"), "left");
    const room = w - 2 * inset - taken - 10;
    this.#text(
      text,
      x + w - inset,
      y + band / 2,
      `${size * 0.88}px`,
      themed(isAlarm ? "bad" : "muted"),
      "right",
      room,
    );
  }

  domain(domain) {
    const { scale } = this.#camera;
    if (domain.margin * scale >= 2) this.outline(domain, 5, themed("line"));
    const size = Math.min(domain.heading * scale * 0.72, 13);
    if (size < MIN_FONT) return;
    const [x, y, w] = this.#camera.rectOf(domain);
    const middle = y + domain.heading * scale - Math.min((domain.heading * scale) / 2, 14);
    const font = `${domain.margin ? 600 : 400} ${size}px`;
    this.#text(domain.name, x + domain.margin * scale, middle, font, themed("muted"), "left", w);
  }

  tile(tile) {
    const { scale } = this.#camera;
    this.#context.fillStyle = themed("card");
    if (scale >= GPU_LINES_FROM) this.#rule(tile, 1, 1, 1);
    this.#rule(tile, tile.nodeW, tile.nodeH, scale < GPU_LINES_FROM ? 1 : Math.round(scale * 0.3));
  }

  /** Draws a node in close-up, with its name and each of its GPUs. */
  node(node, bitmap) {
    for (let y = node.y; y < node.y + node.h; y++) {
      for (let x = node.x; x < node.x + node.w; x++) {
        this.#context.drawImage(bitmap, x, y, 1, 1, ...this.#closeRectOf(node, { x, y }));
      }
    }
    const [left, top, w] = this.#camera.rectOf(node);
    this.#text(node.name, left, top + NAME_HEIGHT - 7, "11px", themed("muted"), "left", w - 4);
  }

  cursor(node, cell) {
    const isClose = this.#camera.scale >= NAMES_FROM;
    if (!isClose) this.outline(node, 2, themed("text"));
    this.#rounded(
      isClose ? this.#closeRectOf(node, cell) : this.#camera.rectOf(cell),
      2,
      themed("text"),
      null,
      2,
    );
  }

  #closeRectOf(node, { x, y }) {
    const [left, top, w, h] = this.#camera.rectOf(node);
    const [stepX, stepY] = [(w - this.#camera.scale / 4) / node.w, (h - NAME_HEIGHT) / node.h];
    return [left + (x - node.x) * stepX, top + NAME_HEIGHT + (y - node.y) * stepY, stepX - 2, stepY - 2].map(
      Math.round,
    );
  }

  /** Draws grid lines in the card's colour: to the right of each column, and at the top of each row. */
  #rule(tile, stepX, stepY, width) {
    const { scale, width: screenW, height: screenH } = this.#camera;
    const [left, top, w, h] = this.#camera.rectOf(tile);
    for (let column = stepX; column <= tile.w; column += stepX) {
      const x = Math.round(left + column * scale) - width;
      if (x > -width && x < screenW) this.#context.fillRect(x, top, width, h);
    }
    for (let row = 0; row < tile.h; row += stepY) {
      const y = Math.round(top + row * scale);
      if (y > -width && y < screenH) this.#context.fillRect(left, y, w, width);
    }
  }

  #rounded(rect, radius, stroke, fill, width) {
    this.#context.beginPath();
    this.#context.roundRect(...rect, radius);
    if (fill) {
      this.#context.fillStyle = fill;
      this.#context.fill();
    }
    this.#stroke(stroke, width);
  }

  #stroke(strokeStyle, lineWidth) {
    Object.assign(this.#context, { strokeStyle, lineWidth }).stroke();
  }

  /** Draws text if it fits, and returns its width. */
  #text(text, x, y, font, fillStyle, textAlign, room = Infinity) {
    Object.assign(this.#context, {
      font: `${font} ${this.#family}`,
      fillStyle,
      textAlign,
      textBaseline: "middle",
    });
    const { width } = this.#context.measureText(text);
    if (width <= room) this.#context.fillText(text, x, y);
    return width;
  }
}
