// Reads the list of releases, and the ones that the search names. Both cost the controller more than its status does,
// so they are read apart from it, and less often.

import { get, unlessMissing } from "./api.js";
import { isCommit, isNamed, looksLikeCommit } from "./query.js";

/** @import {Fault, Reading} from "./api.js" */
/** @import {Release, ReleaseSummary, Row} from "./types.js" */

/**
 * @typedef {object} Search
 * @property {string} query
 * @property {Release[]} found
 * @property {number} more How many others match.
 * @property {Fault} [fault]
 */

/**
 * @typedef {object} Releases
 * @property {ReleaseSummary[]} [list] Newest first. The last good one stays while it cannot be read.
 * @property {Fault} [fault] Why the list cannot be read.
 * @property {Search} [search]
 */

const PAUSE_MS = 5000;
/** Up to this size the list is cheap, and is read at each change so that its counts agree with the stages'. */
const SMALL_FLEET = 200;
/** With several sources, one commit can be part of many releases. */
const MOST_FOUND = 3;

/** Tells when to read something again: after the pause, or as soon as what it depends on has changed. */
function schedule() {
  let last = { key: "", at: -Infinity };
  return (/** @type {unknown} */ inputs) => {
    const next = { key: JSON.stringify(inputs), at: performance.now() };
    const isDue = next.key !== last.key || next.at - last.at >= PAUSE_MS;
    if (isDue) last = next;
    return isDue;
  };
}

/**
 * The list lacks old releases, and the earlier commits of a push. But a search for clusters needs no request.
 * @param {string} query
 * @param {Row[]} rows
 */
function mayBeUnlisted(query, rows) {
  return looksLikeCommit(query) && !rows.some((row) => isNamed(row, query));
}

/**
 * A commit's own release stands for the registry edits that were made on top of it.
 * @param {string} query
 * @param {ReleaseSummary[]} list
 */
function listed(query, list) {
  const named = list.filter(({ id }) => isCommit(id, query));
  return (named.length > 0 ? named : list.filter(({ commit }) => isCommit(commit, query))).map(({ id }) => id);
}

/**
 * @param {() => {reading: Reading | undefined, query: string}} wanted
 * @param {(releases: Releases) => void} deliver
 * @returns {() => void} Reads whatever is due. Call it when the reading or the query has changed.
 */
export function watchReleases(wanted, deliver) {
  /** @type {Releases} */
  const releases = {};
  const isListDue = schedule();
  const isSearchDue = schedule();
  /** A query that the controller does not know is asked again only after a new release. */
  let unknown = "";
  let isBusy = false;

  async function readList() {
    try {
      releases.list = (await get("revisions")).revisions;
      releases.fault = undefined;
    } catch (fault) {
      releases.fault = /** @type {Fault} */ (fault);
    }
  }

  /**
   * @param {string} query
   * @param {Row[]} rows
   * @returns {Promise<Search>}
   */
  async function search(query, rows) {
    const list = releases.list ?? [];
    const attempt = `${query} ${list.at(0)?.id}`;
    const ids = listed(query, list);
    if (ids.length === 0 && attempt !== unknown && mayBeUnlisted(query, rows)) ids.push(query);
    try {
      const answers = await Promise.all(ids.slice(0, MOST_FOUND).map((id) =>
        get(`revisions/${encodeURIComponent(id)}`).catch(unlessMissing)));
      if (answers.includes(null)) unknown = attempt;
      return { query, found: answers.filter(Boolean), more: Math.max(ids.length - MOST_FOUND, 0) };
    } catch (fault) {
      const before = releases.search?.query === query ? releases.search : { query, found: [], more: 0 };
      return { ...before, fault: /** @type {Fault} */ (fault) };
    }
  }

  async function refresh() {
    const { reading, query } = wanted();
    if (isBusy || !reading) return;
    isBusy = true;
    const { status: { stages, orders }, rows } = reading;
    const targets = [stages.map(({ head, target, proven }) => [head, target, proven]), orders.at(-1)?.at];
    const isSmall = rows.length <= SMALL_FLEET;
    const progress = (isSmall || query) && rows.map((row) => row.release + row.state);
    const hasNewList = isListDue([targets, isSmall && progress]);
    if (hasNewList) await readList();
    const hasNewSearch = isSearchDue([query, targets, progress, listed(query, releases.list ?? [])]);
    if (hasNewSearch) releases.search = await search(query, rows);
    isBusy = false;
    if (hasNewList || hasNewSearch) deliver({ ...releases });
    if (wanted().query !== query) refresh();
  }

  return refresh;
}
