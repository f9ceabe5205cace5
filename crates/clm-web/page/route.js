// What the page shows is kept in the address's fragment, so that every view has a link.

const KEYS = /** @type {const} */ (["q", "track", "stage", "state", "reason", "sort", "cluster"]);

/** @typedef {Record<typeof KEYS[number], string>} Route */

export const NO_FILTERS = { q: "", track: "", stage: "", state: "", reason: "" };

export function current() {
  const given = new URLSearchParams(location.hash.slice(1));
  return /** @type {Route} */ (Object.fromEntries(KEYS.map((key) => [key, given.get(key) ?? ""])));
}

/**
 * The same for all routes that list the same rows in the same order.
 * @param {Route} route
 */
export function listing(route) {
  return JSON.stringify({ ...route, cluster: "" });
}

/**
 * The link to the present view with some changes.
 * @param {Partial<Route>} changes
 */
export function link(changes) {
  return `#${new URLSearchParams(Object.entries({ ...current(), ...changes }).filter(([, value]) => value))}`;
}

/**
 * @param {Partial<Route>} changes
 * @param {"pushState" | "replaceState"} how
 */
export function go(changes, how = "pushState") {
  history[how](null, "", link(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}
