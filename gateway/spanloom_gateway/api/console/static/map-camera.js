// Tracks which part of the map's grid is on the screen.

const MIN_SCALE = 0.01;
const MAX_SCALE = 64;
const MAX_FITTED_SCALE = 36;
const MARGIN = 18;

export class Camera {
  scale = 1; // pixels to a cell
  x = 0; // of the grid's origin, on the screen
  y = 0;
  width = 0;
  height = 0;

  rectOf({ x, y, w, h }) {
    return [this.x + x * this.scale, this.y + y * this.scale, w * this.scale, h * this.scale];
  }

  cellAt(x, y) {
    return [(x - this.x) / this.scale, (y - this.y) / this.scale];
  }

  sees(box) {
    const [x, y, w, h] = this.rectOf(box);
    return x < this.width && y < this.height && x + w > 0 && y + h > 0;
  }

  fit(box) {
    this.scale = this.#scaleFor(box);
    this.x = this.width / 2 - (box.x + box.w / 2) * this.scale;
    this.y = this.height / 2 - (box.y + box.h / 2) * this.scale;
  }

  /** The middle and the size of what is seen, in cells, so that a window of any size can show the same. */
  get sight() {
    const middle = this.cellAt(this.width / 2, this.height / 2);
    return [...middle, this.width / this.scale, this.height / this.scale];
  }

  set sight([x, y, w, h]) {
    this.scale = Math.max(Math.min(this.width / w, this.height / h, MAX_SCALE), MIN_SCALE);
    this.x = this.width / 2 - x * this.scale;
    this.y = this.height / 2 - y * this.scale;
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
  }

  /** Zooms about a point of the screen. The size of the whole map bounds zooming out. */
  zoom(factor, x, y, whole) {
    const scale = Math.min(Math.max(this.scale * factor, this.#scaleFor(whole) / 2), MAX_SCALE);
    this.x = x - ((x - this.x) * scale) / this.scale;
    this.y = y - ((y - this.y) * scale) / this.scale;
    this.scale = scale;
  }

  /** Pans just far enough to bring a box into view. */
  reveal(box) {
    const [x, y, w, h] = this.rectOf(box);
    const shift = (start, size, room) =>
      Math.max(MARGIN - start, 0) + Math.min(room - MARGIN - start - size, 0);
    this.pan(shift(x, w, this.width), shift(y, h, this.height));
  }

  #scaleFor({ w, h }) {
    const scale = Math.min((this.width - 2 * MARGIN) / w, (this.height - 2 * MARGIN) / h, MAX_FITTED_SCALE);
    return Math.max(scale, MIN_SCALE);
  }
}
