// The global keyboard shortcuts, and the dialog that lists all shortcuts.

import { h } from "./dom.js";
import { capital } from "./format.js";
import { facts } from "./parts.js";
import { adjust, href } from "./route.js";
import { toggleTheme } from "./theme.js";

export const TABS = ["goodput", "region", "jobs", "queue", "calendar", "tenants", "health", "links"];

const MEANINGS = [
  [`1–${TABS.length}`, capital(TABS.join(", "))],
  ["/", "Find a node or a job"],
  ["[ ]", "One record back or on"],
  ["p", "Play or pause the log"],
  ["l", "Go live"],
  ["t", "Light or dark"],
  ["m", "Go to the map"],
  ["← ↑ → ↓", "On the map: the next GPU; with Shift, the eighth"],
  ["+ - 0", "On the map: zoom in, out, or to fit"],
  ["Enter Esc", "On the map: open the chosen GPU's job, or choose none"],
  ["?", "This list"],
];

const dialog = h(
  "dialog",
  { class: "card", "aria-label": "Keys" },
  h("h2", {}, "Keys"),
  facts(MEANINGS.map(([keys, meaning]) => [keys.split(" ").map((key) => [h("kbd", {}, key), " "]), meaning])),
  h("button", { onclick: () => dialog.close() }, "Close"),
);

export const showKeys = () => dialog.showModal();

export function listenToKeys(timeline) {
  const actions = {
    ...Object.fromEntries(TABS.map((view, at) => [at + 1, () => location.assign(href(view))])),
    "/": () => document.querySelector("input[type=search]")?.focus(),
    "[": () => timeline.step(-1),
    "]": () => timeline.step(1),
    p: () => timeline.togglePlay(),
    l: () => adjust({ at: undefined }),
    t: toggleTheme,
    m: () => document.querySelector("canvas")?.focus(),
    "?": showKeys,
  };
  document.body.append(dialog);
  addEventListener("keydown", (event) => {
    // Some keyboards type brackets with AltGr, which counts as Ctrl and Alt together.
    if (event.metaKey || event.ctrlKey !== event.altKey || dialog.open) return;
    if (event.target.matches("input:not([type=range]), select, textarea")) {
      if (event.key === "Escape") event.target.blur();
    } else if (Object.hasOwn(actions, event.key)) {
      event.preventDefault();
      actions[event.key]();
    }
  });
}
