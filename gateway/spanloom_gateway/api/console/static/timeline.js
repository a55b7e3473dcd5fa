// The slider over the log. It steps by record, not by time.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { number } from "./format.js";
import { adjust, current } from "./route.js";

const PLAY_STEP_MS = 200;
const SEEK_EVERY_MS = 120; // browsers ignore a page that changes its address much more often
const MAX_PLAY_STEPS = 300;

export class Timeline {
  #stride = 0; // in records, while it plays
  #timer = null;
  #wasLive = true;
  #target = null; // a sequence that is not in the address yet
  #slider = h("input", {
    type: "range",
    min: 1,
    "aria-label": "Record",
    oninput: () => this.#seek(this.#slider.valueAsNumber),
  });
  #time = h("input", {
    type: "datetime-local",
    step: 1,
    "aria-label": "Time",
    onchange: () => this.#seekTime(),
  });
  #record = h("output", { "aria-live": "off" });
  #play = h("button", { class: "play", onclick: () => this.togglePlay() });
  #live = h("button", { class: "live", onclick: () => adjust({ at: undefined }) }, "Live");
  element = h(
    "footer",
    { class: "row timeline" },
    this.#play,
    h("button", { "aria-label": "One record back", onclick: () => this.step(-1) }, "‹"),
    h("button", { "aria-label": "One record on", onclick: () => this.step(1) }, "›"),
    [this.#slider, this.#record, this.#time, this.#live],
  );

  /** `end` is the log's newest position. */
  constructor(end) {
    this.end = end;
  }

  extendTo(end) {
    this.end = end;
    this.show();
  }

  show() {
    const isLive = current().at === undefined;
    if (isLive) this.#stride = 0;
    if (isLive !== this.#wasLive && document.activeElement !== this.#time) this.#time.value = ""; // until it is known
    this.#wasLive = isLive;
    this.#slider.max = this.end.sequence;
    this.#slider.value = this.#sequence;
    this.#live.ariaPressed = isLive;
    this.element.classList.toggle("past", !isLive);
    patch(this.#record, `Record ${number(this.#sequence)}`, !isLive && ` of ${number(this.end.sequence)}`);
    patch(this.#play, this.#stride ? "Pause" : "Play");
  }

  showTime({ at_s: atS }) {
    if (document.activeElement === this.#time) return;
    const offsetMs = new Date(atS * 1000).getTimezoneOffset() * 60_000;
    this.#time.value = new Date(atS * 1000 - offsetMs).toISOString().slice(0, 19);
  }

  step(records) {
    this.#seek(this.#sequence + records);
  }

  /** Pauses, or plays from the record that is shown (from the first, while live). */
  togglePlay() {
    const from = current().at ?? 1;
    this.#stride = this.#stride ? 0 : Math.ceil((this.end.sequence - from) / MAX_PLAY_STEPS);
    if (current().at === undefined) this.#goTo(from);
    else this.advance();
    this.show();
  }

  /** Plays the next step. Called once a record is shown, so that playing never outruns the gateway. */
  advance() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#stride && this.#goTo(this.#sequence + this.#stride), PLAY_STEP_MS);
  }

  get #sequence() {
    return this.#target ?? current().at ?? this.end.sequence;
  }

  #seek(sequence) {
    if (this.#target === null) {
      setTimeout(() => {
        this.#goTo(this.#target);
        this.#target = null;
        this.show();
      }, SEEK_EVERY_MS);
    }
    this.#stride = 0;
    this.#target = Math.min(Math.max(sequence, 1), this.end.sequence);
    this.show();
  }

  #goTo(sequence) {
    adjust({ at: sequence < this.end.sequence ? sequence : undefined }, "time");
  }

  async #seekTime() {
    const asked = this.#time.value;
    const timeS = new Date(asked).getTime() / 1000;
    if (!(timeS > 0)) return; // it is half typed
    const { sequence } = await get("position", { at_s: timeS + 0.999 }); // to the end of that second
    if (this.#time.value === asked) this.#seek(sequence);
  }
}
