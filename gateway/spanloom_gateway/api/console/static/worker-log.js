// The end of one worker's output, which follows the worker while it runs.

import { get, pause } from "./api.js";
import { h, patch } from "./dom.js";
import { number, sentence } from "./format.js";
import { adjust } from "./route.js";

const LINES = 1000;
const MAX_CHARACTERS = 500_000;
const POLL_MS = 1500;
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export class WorkerLog {
  #title = h("h2", { class: "grow" });
  #worker = h("input", { type: "number", min: 0, onchange: () => adjust({ worker: this.#worker.value }) });
  #picker = h("label", { class: "row muted" }, "Worker", this.#worker);
  #text = h("pre", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
  #note = h("p", { class: "muted" });
  #key = null;
  #aborter = new AbortController();
  #isRunning = false;
  element = h(
    "section",
    { class: "card column output" },
    h("div", { class: "row" }, this.#title, this.#picker),
    this.#text,
    this.#note,
  );

  /** With no worker asked for, it shows the one that failed, or the first. `refusal` stands in for the output. */
  show(id, run, asked, refusal) {
    const worker = /^\d+$/.test(asked) ? Number(asked) : (run.failed_worker?.index ?? 0);
    const key = JSON.stringify([run.attempt, worker, refusal]);
    this.#isRunning = run.end_s === null;
    if (key === this.#key) return;
    this.#key = key;
    this.#aborter.abort();
    this.#aborter = new AbortController();
    this.#worker.value = worker;
    this.#picker.hidden = Boolean(refusal);
    this.#text.hidden = true;
    patch(this.#title, `Output of attempt ${run.attempt}`);
    patch(this.#note, refusal || "Reading…");
    if (!refusal)
      this.#follow(
        `jobs/${encodeURIComponent(id)}/output`,
        { attempt: run.attempt, worker },
        this.#aborter.signal,
      );
  }

  async #follow(path, query, signal) {
    const decoder = new TextDecoder();
    let [text, from] = ["", { tail: LINES }];
    try {
      while (this.element.isConnected) {
        const wasRunning = this.#isRunning;
        const { offset, data } = await get(path, { ...query, ...from }, signal);
        const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
        if (text && offset > from.offset) text += "\n[Some output was dropped here.]\n";
        text = (text + decoder.decode(bytes, { stream: true })).slice(-MAX_CHARACTERS);
        from = { offset: offset + bytes.length };
        if (bytes.length || !text) this.#write(text);
        if (!bytes.length && !wasRunning) return;
        await pause(bytes.length ? POLL_MS / 10 : POLL_MS);
      }
    } catch (error) {
      if (!signal.aborted) patch(this.#note, sentence(error.message));
    }
  }

  #write(text) {
    const box = this.#text;
    const isAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
    // A progress bar rewrites its line after a carriage return.
    const lines = text
      .replace(TERMINAL_CODES, "")
      .split("\n")
      .map((line) => line.trimEnd().split("\r").at(-1));
    box.hidden = !text;
    patch(box, lines.slice(-LINES - 1).join("\n"));
    if (isAtEnd) box.scrollTop = box.scrollHeight;
    const more = [
      `The last ${number(LINES)} lines. `,
      h("code", {}, "spanloom logs"),
      " gives all that is kept.",
    ];
    patch(this.#note, text ? lines.length > LINES && more : "It has printed nothing.");
  }
}
