// Keeps the current view in the URL's fragment, so that any view of any moment can be linked to.

/** Returns `view` and the parameters. `at` is the log's sequence, and is absent while live. */
export function current() {
  const [, view, query] = location.hash.match(/^#\/([a-z]*)\??(.*)/) ?? [];
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const at = /^\d+$/.test(parameters.at) ? Number(parameters.at) : undefined;
  return { ...parameters, view: view || "region", at };
}

/** Returns a link to a view of the moment that is shown now, unless `at` names another. */
export function href(view, parameters = {}) {
  const given = Object.entries({ at: current().at, ...parameters }).filter(
    ([, value]) => value || value === 0,
  );
  return `#/${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** Changes parameters of this view, without a step in the browser's history. */
export function adjust(changes) {
  const { view, ...parameters } = current();
  location.replace(href(view, { ...parameters, ...changes }));
}
