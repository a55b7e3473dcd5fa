// The map as a widget: a canvas that is panned, zoomed and inspected by pointer or by keyboard.
// It shows what the address says, but for a gesture that is still going on.

import { h, patch } from "./dom.js";
import { aim, choiceOf, chosenIn, zoomOf } from "./map-address.js";
import { Camera } from "./map-camera.js";
import { draw } from "./map-draw.js";
import { Layout } from "./map-layout.js";
import { adjust, current } from "./route.js";
import { resolve } from "./theme.js";

const ZOOM_STEP = 1.6;
const LONG_STEP = 8;
const MAX_CLICK_TRAVEL = 4;
const SETTLE_MS = 150; // browsers ignore a page that changes its address much more often
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class GpuMap {
  layout = new Layout([]);
  #shape = "";
  #scene = null;
  #camera = new Camera();
  #home = null; // the box that is shown if the address has no zoom
  #unsaved = {}; // the gesture's changes to the address
  #saveTimer = null;
  #hovered = -1;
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
    on("pointerleave", () => this.#hover(-1));
    on("focus", () => this.#redraw());
    on("blur", () => this.#redraw());
    on("dblclick", (event) => this.#open(this.#gpuUnder(event)));
    on("wheel", (event) => this.#wheel(event));
    on("keydown", (event) => this.#key(event));
  }

  /** Lays the clusters out, unless they are as they were. */
  arrange(maps) {
    const shape = JSON.stringify(maps.map(({ name, levels, groups }) => [name, levels, groups]));
    if (shape !== this.#shape) [this.#shape, this.layout, this.#hovered] = [shape, new Layout(maps), -1];
  }

  /**
   * A painting has `colours`, and `indices` into them, one for each GPU. `describe(gpu)` gives a tip,
   * and `linkOf(gpu)` perhaps an address. `home` is the box to fit, if not the whole. `hasCard` says
   * that the view describes the chosen GPU itself.
   */
  show({ painting, notes, links, describe, linkOf, home, hasCard }) {
    const { layout } = this;
    const image = new ImageData(layout.w, layout.h);
    const pixels = new Uint32Array(image.data.buffer);
    const palette = Uint32Array.from(painting.colours, (colour) => resolve(colour).pixel);
    for (let gpu = 0; gpu < layout.gpus; gpu++) pixels[layout.cells[gpu]] = palette[painting.indices[gpu]];
    const bitmap = new OffscreenCanvas(layout.w, layout.h);
    bitmap.getContext("2d").putImageData(image, 0, 0);
    this.#scene = { layout, bitmap, notes, links, describe, linkOf, hasCard };
    this.#home = home ?? this.#whole;
    this.#redraw();
  }

  focus() {
    this.#canvas.focus();
  }

  get #route() {
    return { ...current(), ...this.#unsaved };
  }

  get #chosen() {
    return chosenIn(this.layout, this.#route);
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
    if (this.#scene?.layout !== this.layout || !this.#camera.width) return;
    aim(this.#camera, this.layout, this.#route, this.#home);
    const context = this.#canvas.getContext("2d", { alpha: false });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    draw(context, this.#camera, { ...this.#scene, hovered: this.#hovered, chosen: this.#chosen });
    this.#placeTip();
  }

  #placeTip() {
    const tellsOfChosen = !this.#scene.hasCard || document.activeElement === this.#canvas;
    const gpu = this.#hovered < 0 && tellsOfChosen ? this.#chosen : this.#hovered;
    const isSeen = gpu >= 0 && this.#camera.sees(this.layout.cellOf(gpu));
    patch(this.#tip, isSeen && this.#scene.describe(gpu));
    this.#canvas.style.cursor = this.#hovered >= 0 ? "pointer" : "";
    if (!isSeen) return;
    const [x, y, w, h] = this.#camera.rectOf(this.layout.cellOf(gpu));
    const beside = (start, size, tipSize, room) =>
      `${Math.max(start + size + 14 + tipSize < room ? start + size + 14 : start - 14 - tipSize, 0)}px`;
    this.#tip.style.left = beside(x, w, this.#tip.offsetWidth, this.#camera.width);
    this.#tip.style.top = beside(y, h, this.#tip.offsetHeight, this.#camera.height);
  }

  /** Shows changes at once, and puts them in the address when the gesture pauses. */
  #change(changes) {
    Object.assign(this.#unsaved, changes);
    clearTimeout(this.#saveTimer);
    this.#saveTimer = setTimeout(() => this.#save("map"), SETTLE_MS);
    this.#redraw();
  }

  #save(gesture = undefined) {
    const changes = this.#unsaved;
    this.#unsaved = {};
    if (this.element.isConnected) adjust(changes, gesture);
  }

  /** Applies `move` to the camera, from where the address and the gesture so far have put it. */
  #moveCamera(move) {
    if (!this.#scene) return;
    aim(this.#camera, this.layout, this.#route, this.#home);
    const before = zoomOf(this.#camera);
    move(this.#camera);
    if (zoomOf(this.#camera) !== before) this.#change({ zoom: zoomOf(this.#camera) });
  }

  #choose(gpu) {
    // Such a zoom would follow the choice, and move the map under the pointer.
    if (["node", "cluster"].includes(this.#route.zoom)) {
      aim(this.#camera, this.layout, this.#route, this.#home);
      this.#change({ zoom: zoomOf(this.#camera) });
    }
    this.#change(choiceOf(this.layout, gpu));
  }

  #hover(gpu) {
    if (gpu === this.#hovered) return;
    this.#hovered = gpu;
    this.#redraw();
  }

  #gpuUnder({ offsetX, offsetY }) {
    return this.layout.gpuAt(...this.#camera.cellAt(offsetX, offsetY));
  }

  #open(gpu) {
    const link = gpu >= 0 && this.#scene.linkOf(gpu);
    if (!link) return;
    this.#save();
    location.assign(link);
  }

  #goHome() {
    this.#change({ zoom: "" });
    this.#save();
  }

  /** Zooms about a point, or else the chosen GPU, or else the middle. */
  #zoom(factor, point = null) {
    this.#moveCamera((camera) => {
      const cell = this.#chosen >= 0 && this.layout.cellOf(this.#chosen);
      const middle = cell && camera.sees(cell) ? camera.rectOf(cell) : [camera.width / 2, camera.height / 2];
      const [x, y] = point ?? middle;
      camera.zoom(factor, x, y, this.#whole);
    });
  }

  #press(event) {
    if (event.button !== 0) return;
    this.#travel = 0;
    this.#canvas.setPointerCapture(event.pointerId);
  }

  #move(event) {
    if (this.#travel === null) return this.#hover(this.#gpuUnder(event));
    this.#travel += Math.hypot(event.movementX, event.movementY);
    if (this.#travel <= MAX_CLICK_TRAVEL) return;
    this.#moveCamera((camera) => camera.pan(event.movementX, event.movementY));
  }

  #release(event) {
    if (this.#travel !== null && this.#travel <= MAX_CLICK_TRAVEL) this.#choose(this.#gpuUnder(event));
    this.#travel = null;
    this.#save();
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
    else if (event.key === "Enter") this.#open(this.#chosen);
    else if (event.key === "Escape") this.#choose(-1);
    else return;
    event.preventDefault();
  }

  #walk(dx, dy, steps) {
    const { layout } = this;
    let gpu = this.#chosen;
    if (gpu < 0) gpu = layout.nodes.find((node) => this.#camera.sees(node))?.first ?? 0;
    else for (let step = 0; step < steps; step++) gpu = layout.beside(gpu, dx, dy);
    this.#hovered = -1;
    this.#choose(gpu);
    this.#moveCamera((camera) => camera.reveal(layout.cellOf(gpu)));
  }
}
