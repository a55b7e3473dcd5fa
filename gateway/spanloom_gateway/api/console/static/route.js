// Keeps all that a view shows in the URL's fragment, so that it can be linked to and Back returns to it.
// `routechange` is dispatched on the window whenever the fragment changes.

const GESTURE_GAP_MS = 1500;

let last = {}; // the gesture that made the current step of the history, and when it last moved

/** Returns `view` and the parameters. `at` is the log's sequence, and is absent while live. */
export function current() {
  const [, view, query] = location.hash.match(/^#\/([a-z]*)\??(.*)/) ?? [];
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const at = /^\d+$/.test(parameters.at) ? Number(parameters.at) : undefined;
  return { ...parameters, view: view || "goodput", at };
}

/** Returns a link to a view of the moment that is shown now, unless `at` names another. */
export function href(view, parameters = {}) {
  const given = Object.entries({ at: current().at, ...parameters }).filter(
    ([, value]) => value || value === 0,
  );
  return `#/${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** Returns a link to this view with some parameters changed. An empty value removes one. */
export function hrefWith(changes) {
  const { view, ...parameters } = current();
  return href(view, { ...parameters, ...changes });
}

/**
 * Changes parameters of this view, as a step in the browser's history. A run of changes that name the same
 * `gesture`, such as the letters of a search, makes one step.
 */
export function adjust(changes, gesture = undefined) {
  const address = hrefWith(changes);
  if (address === hrefWith({})) return;
  const continues = gesture && gesture === last.gesture && performance.now() - last.atMs < GESTURE_GAP_MS;
  history[continues ? "replaceState" : "pushState"](null, "", address);
  last = { gesture, atMs: performance.now() };
  dispatchEvent(new Event("routechange"));
}

addEventListener("hashchange", () => {
  last = {};
  dispatchEvent(new Event("routechange"));
});
