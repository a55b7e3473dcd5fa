// The banner over every view, which says what is unwell at the moment that is shown.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { href } from "./route.js";

export class Alarms {
  element = h("div", { class: "alarms", role: "status", "aria-label": "Alarms", hidden: "" });

  async show({ at }, signal) {
    const alarms = await get("alarms", { at }, signal);
    const raised = [
      [alarms.silent_clusters.length, "silent cluster"],
      [alarms.shrunken_links.length, "shrunken link"],
      [alarms.devices, "unwell device"],
      [alarms.stalled_jobs, "stalled job"],
      [alarms.offenders, "repeat offender"],
    ].filter(([amount]) => amount);
    const text = raised.map(([amount, noun]) => count(amount, noun)).join(" · ");
    patch(this.element, text && h("a", { href: href("health") }, text));
    this.element.hidden = !text;
  }
}
