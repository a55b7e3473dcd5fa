// Draws stretches of time against one axis, for a job's runs and for the calendar.

import { h } from "./dom.js";

const TICKS = 3;

/** Returns a formatter that tells apart the times in a stretch of this length. */
export function clockFor(lengthS) {
  const day = { month: "short", day: "numeric" };
  const time = { hour: "numeric", minute: "2-digit", second: lengthS < 600 ? "2-digit" : undefined };
  const style = lengthS > 5 * 86400 ? day : lengthS > 12 * 3600 ? { ...day, ...time } : time;
  const format = new Intl.DateTimeFormat(undefined, style);
  return (timeS) => format.format(timeS * 1000);
}

export function axis(fromS, toS) {
  const clock = clockFor(toS - fromS);
  const tick = (_, at) => h("span", {}, clock(fromS + ((toS - fromS) * at) / (TICKS - 1)));
  return h("div", { class: "axis" }, Array.from({ length: TICKS }, tick));
}

/** Each lane is a `label` and its `spans`, each with `fromS`, `toS`, a `colour`, a `title` and perhaps an `href`. */
export function lanes(fromS, toS, rows) {
  const share = (timeS) => (100 * (Math.min(Math.max(timeS, fromS), toS) - fromS)) / (toS - fromS || 1);
  const span = (each) =>
    h(each.href ? "a" : "span", {
      href: each.href,
      title: each.title,
      "aria-label": each.href && each.title,
      "--from": `${share(each.fromS)}%`,
      "--share": `${share(each.toS) - share(each.fromS)}%`,
      "--colour": each.colour,
    });
  return h(
    "div",
    { class: "lanes" },
    rows.map(({ label, spans }) => [
      h("div", { class: "label" }, label),
      h("div", { class: "lane" }, spans.map(span)),
    ]),
    h("span", {}),
    axis(fromS, toS),
  );
}
