// Searches, filters and sorts the fleet.

import { commits } from "./format.js";
import { needsPerson, STATES } from "./vocabulary.js";

/** @import {Route} from "./route.js" */
/** @import {Release, Row} from "./types.js" */

/**
 * How a cluster fared with the release that is searched for.
 * @typedef {{release: string, error: string | null, gotAt: string | null}} Match
 */

/**
 * A row `isLeaving` if it no longer belongs in the list.
 * @typedef {Row & {match?: Match, isLeaving?: boolean}} ListedRow
 */

/** A shorter text is the start of too many commits by chance. */
const SHORTEST_COMMIT = 4;
const { compare } = new Intl.Collator("en", { numeric: true });
const STATE_ORDER = Object.keys(STATES);

/**
 * @param {string | null} revision
 * @param {string} query In lower case.
 */
export function isCommit(revision, query) {
  if (!revision) return false;
  const whole = revision.toLowerCase();
  return whole === query || (query.length >= SHORTEST_COMMIT && commits(whole).some((id) => id.startsWith(query)));
}

/** @param {Route} route */
export function queryOf(route) {
  return route.q.trim().toLowerCase();
}

/** @param {{id: string, alias: string}} cluster */
export function nameOf({ id, alias }) {
  return alias || id;
}

/** @param {string} query In lower case. */
export function looksLikeCommit(query) {
  return query.length >= SHORTEST_COMMIT && /^[0-9a-f]+$/.test(query);
}

/**
 * @param {Row} row
 * @param {string} query In lower case.
 */
export function isNamed(row, query) {
  return [row.id, row.alias].some((text) => text.toLowerCase().includes(query));
}

/**
 * @param {Row} row
 * @param {string} query In lower case.
 */
function runsCommit(row, query) {
  return isCommit(row.revision, query) || isCommit(row.release, query);
}

/**
 * The clusters that have the query in their name, and those that have one of the releases, are getting it, or failed on
 * it. Until the releases have been read, a commit is found where it runs.
 * @param {Row[]} rows
 * @param {string} query In lower case.
 * @param {Release[]} releases What the query names.
 * @returns {ListedRow[]}
 */
export function searched(rows, query, releases) {
  if (!query) return rows;
  /** @type {Map<string, Match>} */
  const touched = new Map();
  for (const { id: release, clusters } of releases) {
    for (const { id, has, error, is_updating: isUpdating, got_at: gotAt } of clusters) {
      const isTouched = error || isUpdating || has !== "lacks";
      if (isTouched && !touched.get(id)?.error) touched.set(id, { release, error, gotAt });
    }
  }
  return rows
    .filter((row) => isNamed(row, query) || (releases.length > 0 ? touched.has(row.id) : runsCommit(row, query)))
    .map((row) => ({ ...row, match: touched.get(row.id) }));
}

/**
 * Applies every filter but the state, whose counts are taken from the result.
 * @param {ListedRow[]} rows
 * @param {Route} route
 */
export function narrow(rows, route) {
  const keys = /** @type {const} */ (["track", "stage", "reason"]).filter((key) => route[key]);
  return rows.filter((row) => keys.every((key) => row[key] === route[key]));
}

/**
 * The lower, the sooner it needs a look.
 * @param {ListedRow} row
 */
function urgency(row) {
  if (row.state === "failed" || row.match?.error) return 0;
  if (row.blocked_pods) return 1;
  if (needsPerson(row.reason) || row.drifted_objects) return 2;
  return 2 + STATE_ORDER.indexOf(row.state);
}

/**
 * @param {ListedRow[]} rows
 * @param {string} sort A column, after a `-` to reverse it. By default, what needs attention comes first.
 * @param {string[]} stages In the policy's order.
 */
export function sorted(rows, sort, stages) {
  const stage = (/** @type {Row} */ row) => stages.indexOf(row.stage);
  const since = (/** @type {Row} */ row) => (row.outdated_since ? Date.parse(row.outdated_since) : Number.MAX_VALUE);
  /** @type {Map<string, (a: Row, b: Row) => number>} */
  const orders = new Map([
    ["name", (a, b) => compare(nameOf(a), nameOf(b))],
    ["stage", (a, b) => stage(a) - stage(b)],
    ["state", (a, b) => STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state)],
    ["revision", (a, b) => compare(a.revision, b.revision)],
    ["outdated", (a, b) => since(a) - since(b)],
  ]);
  const order = orders.get(sort.replace(/^-/, "")) ?? ((a, b) => urgency(a) - urgency(b) || stage(a) - stage(b));
  const sign = sort.startsWith("-") ? -1 : 1;
  return rows.toSorted((a, b) => sign * order(a, b) || compare(nameOf(a), nameOf(b)) || compare(a.id, b.id));
}
