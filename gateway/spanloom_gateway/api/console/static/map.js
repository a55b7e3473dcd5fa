// The map as a widget: a canvas that is panned, zoomed and inspected by pointer or by keyboard.

import { h, patch } from "./dom.js";
import { Camera } from "./map-camera.js";
import { draw } from "./map-draw.js";
import { Layout } from "./map-layout.js";
import { resolve } from "./theme.js";

const ZOOM_STEP = 1.6;
const LONG_STEP = 8;
const MAX_CLICK_TRAVEL = 4;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class GpuMap {
  layout = new Layout([]);
  #shape = "";
  #scene = null;
  #camera = new Camera();
  #home = null; // the box that the camera follows, until the reader moves it
  #isAtHome = true;
  #cursor = -1;
  #travel = null; // of the pointer, since it was pressed
  #frame = null;
  #canvas = h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Map of GPUs. Arrow keys move between them.",
  });
  #tip = h("div", { class: "card tip", "aria-live": "polite" });
  element = h(
    "div",
    { class: "map" },
    this.#canvas,
    h(
      "div",
      { class: "zoom" },
      h("button", { "aria-label": "Zoom in", onclick: () => this.#zoom(ZOOM_STEP) }, "+"),
      h("button", { "aria-label": "Zoom out", onclick: () => this.#zoom(1 / ZOOM_STEP) }, "−"),
      h("button", { onclick: () => this.#goHome() }, "Fit"),
    ),
    this.#tip,
  );

  constructor() {
    new ResizeObserver(() => this.#resize()).observe(this.#canvas);
    const on = (type, handle) => this.#canvas.addEventListener(type, handle, { passive: false });
    on("pointerdown", (event) => this.#press(event));
    on("pointermove", (event) => this.#move(event));
    on("pointerup", (event) => this.#release(event));
    on("pointercancel", () => (this.#travel = null));
    on("pointerleave", () => this.#point(-1));
    on("blur", () => this.#point(-1));
    on("wheel", (event) => this.#wheel(event));
    on("keydown", (event) => this.#key(event));
  }

  /** Lays the clusters out, unless they are as they were. */
  arrange(maps) {
    const shape = JSON.stringify(maps.map(({ name, levels, groups }) => [name, levels, groups]));
    if (shape !== this.#shape) [this.#shape, this.layout, this.#cursor] = [shape, new Layout(maps), -1];
  }

  /**
   * A painting has `colours`, and `indices` into them, one for each GPU. `describe(gpu)` gives a tip,
   * and `linkOf(gpu)` perhaps an address. `home` is the box to fit, if not the whole.
   */
  show({ painting, notes, links, describe, linkOf, home }) {
    const { layout } = this;
    const image = new ImageData(layout.w, layout.h);
    const pixels = new Uint32Array(image.data.buffer);
    const palette = Uint32Array.from(painting.colours, (colour) => resolve(colour).pixel);
    for (let gpu = 0; gpu < layout.gpus; gpu++) pixels[layout.cells[gpu]] = palette[painting.indices[gpu]];
    const bitmap = new OffscreenCanvas(layout.w, layout.h);
    bitmap.getContext("2d").putImageData(image, 0, 0);
    this.#scene = { layout, bitmap, notes, links, describe, linkOf };
    this.#home = home ?? this.#whole;
    this.#redraw();
  }

  focusOn(box, gpu = -1) {
    this.#isAtHome = false;
    this.#camera.fit(box);
    this.#canvas.focus();
    this.#cursor = gpu;
    this.#redraw();
  }

  get #whole() {
    return { x: 0, y: 0, w: this.layout.w, h: this.layout.h };
  }

  #resize() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!width) return;
    Object.assign(this.#camera, { width, height });
    Object.assign(this.#canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    this.#draw(); // at once, for resizing has cleared it
  }

  #redraw() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#draw();
    });
  }

  #draw() {
    if (!this.#scene) return;
    if (this.#isAtHome) this.#camera.fit(this.#home);
    const context = this.#canvas.getContext("2d", { alpha: false });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    draw(context, this.#camera, { ...this.#scene, cursor: this.#cursor });
    this.#placeTip();
  }

  #placeTip() {
    patch(this.#tip, this.#cursor >= 0 && this.#scene.describe(this.#cursor));
    this.#canvas.style.cursor = this.#cursor >= 0 && this.#scene.linkOf(this.#cursor) ? "pointer" : "";
    if (this.#cursor < 0) return;
    const [x, y, w, h] = this.#camera.rectOf(this.layout.cellOf(this.#cursor));
    const beside = (start, size, tipSize, room) =>
      `${Math.max(start + size + 14 + tipSize < room ? start + size + 14 : start - 14 - tipSize, 0)}px`;
    this.#tip.style.left = beside(x, w, this.#tip.offsetWidth, this.#camera.width);
    this.#tip.style.top = beside(y, h, this.#tip.offsetHeight, this.#camera.height);
  }

  #point(gpu) {
    if (gpu === this.#cursor) return;
    this.#cursor = gpu;
    this.#redraw();
  }

  #gpuUnder({ offsetX, offsetY }) {
    return this.layout.gpuAt(...this.#camera.cellAt(offsetX, offsetY));
  }

  #open(gpu) {
    const link = gpu >= 0 && this.#scene.linkOf(gpu);
    if (link) location.assign(link);
  }

  #goHome() {
    this.#isAtHome = true;
    this.#redraw();
  }

  /** Zooms about a point, or else the cursor, or else the middle. */
  #zoom(factor, point = null) {
    const camera = this.#camera;
    const cell = this.#cursor >= 0 ? camera.rectOf(this.layout.cellOf(this.#cursor)) : null;
    const [x, y] = point ?? cell ?? [camera.width / 2, camera.height / 2];
    this.#isAtHome = false;
    camera.zoom(factor, x, y, this.#whole);
    this.#redraw();
  }

  #press(event) {
    if (event.button !== 0) return;
    this.#travel = 0;
    this.#canvas.setPointerCapture(event.pointerId);
  }

  #move(event) {
    if (this.#travel === null) return this.#point(this.#gpuUnder(event));
    this.#travel += Math.hypot(event.movementX, event.movementY);
    this.#isAtHome = false;
    this.#camera.pan(event.movementX, event.movementY);
    this.#redraw();
  }

  #release(event) {
    if (this.#travel !== null && this.#travel <= MAX_CLICK_TRAVEL) this.#open(this.#gpuUnder(event));
    this.#travel = null;
  }

  #wheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 20);
    this.#zoom(Math.exp(-pixels / 400), [event.offsetX, event.offsetY]);
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.layout.gpus) return;
    if (event.key in DIRECTIONS) this.#walk(...DIRECTIONS[event.key], event.shiftKey ? LONG_STEP : 1);
    else if (event.key === "+" || event.key === "=") this.#zoom(ZOOM_STEP);
    else if (event.key === "-") this.#zoom(1 / ZOOM_STEP);
    else if (event.key === "0") this.#goHome();
    else if (event.key === "Enter") this.#open(this.#cursor);
    else if (event.key === "Escape") this.#point(-1);
    else return;
    event.preventDefault();
  }

  #walk(dx, dy, steps) {
    const { layout } = this;
    let gpu = this.#cursor;
    if (gpu < 0) gpu = layout.nodes.find((node) => this.#camera.sees(node))?.first ?? 0;
    else for (let step = 0; step < steps; step++) gpu = layout.beside(gpu, dx, dy);
    this.#isAtHome = false;
    this.#camera.reveal(layout.cellOf(gpu));
    this.#point(gpu);
  }
}
