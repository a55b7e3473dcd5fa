// Starts the console, and keeps the view that is shown in step with the address and with the log.

import { Alarms } from "./alarms.js";
import { apiEvents, get, pause } from "./api.js";
import { h, patch } from "./dom.js";
import { number, sentence } from "./format.js";
import { Header } from "./header.js";
import { listenToKeys } from "./keys.js";
import { empty } from "./parts.js";
import { current } from "./route.js";
import { signIn } from "./sign-in.js";
import { Timeline } from "./timeline.js";
import { CalendarView } from "./view-calendar.js";
import { DrainView } from "./view-drain.js";
import { GoodputView } from "./view-goodput.js";
import { HealthView } from "./view-health.js";
import { JobView } from "./view-job.js";
import { JobsView } from "./view-jobs.js";
import { QueueView } from "./view-queue.js";
import { LinksView } from "./view-links.js";
import { RegionView } from "./view-region.js";
import { RunsView } from "./view-runs.js";
import { SubmitView } from "./view-submit.js";
import { TenantsView } from "./view-tenants.js";

// Each has an `element`, an async `show(route, nowS, signal)`, and perhaps a `follow(route)` for what needs no load.
const VIEWS = {
  goodput: GoodputView,
  region: RegionView,
  jobs: JobsView,
  queue: QueueView,
  calendar: CalendarView,
  tenants: TenantsView,
  job: JobView,
  runs: RunsView,
  submit: SubmitView,
  drain: DrainView,
  health: HealthView,
  links: LinksView,
};
const MIN_REST_MS = 250;

const notice = h("div", { class: "notice", role: "status" });
document.body.append(notice);
apiEvents.addEventListener("retrying", ({ detail }) => patch(notice, detail && sentence(detail)));

const header = new Header(await signIn());
const timeline = new Timeline(await get("position"));
const failure = h("div", { role: "alert" });
const alarms = new Alarms();
const wait = h("div", { class: "card wait", role: "status" });
const main = h("main", {}, failure);
document.body.append(
  h("div", { class: "shell" }, header.element, alarms.element, main, wait, timeline.element),
);
listenToKeys(timeline);

let shown = null; // the view, its key, and what aborts its requests
let loaded = null; // the route that the page is true of
let loading = null;
let isStale = false;

/** Reloads the view. Calls made during a load are merged into one more load. */
function refresh() {
  isStale = true;
  loading ??= (async () => {
    while (isStale) {
      isStale = false;
      await load(shown, current());
    }
    loading = null;
  })();
  return loading;
}

async function load({ view, aborter: { signal } }, route) {
  try {
    const position = route.at === undefined ? timeline.end : await get("position", { at: route.at }, signal);
    const nowS = route.at === undefined ? Date.now() / 1000 : position.at_s;
    if (route.at === current().at) timeline.showTime(position);
    await Promise.all([view.show(route, nowS, signal), alarms.show(route, signal)]);
    signal.throwIfAborted();
    patch(failure);
    view.element.hidden = false;
  } catch (error) {
    if (signal.aborted) return;
    if (!error.status) reportError(error);
    const isOfThePast = error.status === 404 && route.at !== undefined;
    patch(failure, empty(sentence(isOfThePast ? `${error.message} at this record` : error.message)));
    view.element.hidden = true;
  }
  loaded = route;
  markStale();
  timeline.advance();
}

/** Keeps what is on the page from passing for what the address asks for, until that has loaded. */
function markStale() {
  const route = current();
  const subjectOf = ({ zoom, node, gpu, ...rest }) => JSON.stringify(rest); // a map shows those at once
  const isWaiting = !loaded || subjectOf(loaded) !== subjectOf(route);
  const isOtherEra = !loaded || (loaded.at === undefined) !== (route.at === undefined);
  main.ariaBusy = isWaiting;
  main.parentElement.dataset.stale = isOtherEra ? "hidden" : isWaiting ? "dimmed" : "";
  patch(wait, isWaiting && (route.at === undefined ? "Loading…" : `Loading record ${number(route.at)}…`));
}

function followAddress() {
  const route = current();
  const key = `${route.view} ${route.id}`;
  // Going live must not wait for a long replay.
  if (shown && (shown.key !== key || route.at === undefined)) {
    shown.aborter.abort();
    shown = { ...shown, aborter: new AbortController() };
  }
  if (shown?.key !== key) {
    const view = new (Object.hasOwn(VIEWS, route.view) ? VIEWS[route.view] : GoodputView)();
    shown = { key, view, aborter: new AbortController() };
    view.element.hidden = true;
    patch(failure);
    main.replaceChildren(failure, view.element);
  }
  header.show(route);
  timeline.show();
  markStale();
  shown.view.follow?.(route);
  refresh();
}

/** Refreshes as the log grows. It pauses for longer than each load took, to bound the gateway's load. */
async function followLog() {
  for (;;) {
    timeline.extendTo(await get("position", { after: timeline.end.sequence }));
    const beganMs = performance.now();
    if (current().at === undefined && !document.hidden) await refresh();
    await pause(Math.max(MIN_REST_MS, 2 * (performance.now() - beganMs)));
  }
}

addEventListener("routechange", followAddress);
addEventListener("themechange", refresh);
addEventListener("stale", refresh);
document.addEventListener("visibilitychange", refresh);
followAddress();
followLog().catch((error) => patch(notice, `${sentence(error.message)} Load the page again.`));
