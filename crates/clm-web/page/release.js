// The release that the search names: what it is, where it stands, what failed, and who ordered what.

import { orderButtons } from "./controls.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { orderList } from "./orders.js";
import { isCommit, nameOf } from "./query.js";
import { link, NO_FILTERS } from "./route.js";
import { standing, wasCutShort } from "./standing.js";
import { badge, folded, notice, prose, relative, revision, revisionLink } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Stage} from "./lanes.js" */
/** @import {Search} from "./releases.js" */
/** @import {Release, ReleaseCluster, Status} from "./types.js" */

/** Of each list, the others are folded away. */
const OPEN_ITEMS = 3;
/** Errors that name their cluster can be as many as the fleet. The table has them all. */
const MOST_ERRORS = 20;
const MOST_NAMES = 6;

/**
 * @param {Search} search
 * @param {Stage[]} stages
 * @param {Status} status
 */
export function searchView({ query, found, more, fault }, stages, status) {
  return [
    fault && (fault.status === 409
      ? notice({ label: "Several releases match.", tone: "idle", icon: "alert" }, "Type more of the id.")
      : notice({ label: "The release cannot be read now.", tone: "warn", icon: "alert" }, fault.message)),
    ...found.map((release) => card(release, query, stages, status)),
    more > 0 && h("p", { class: "faint" }, `The search also matches ${count(more, "older release")}.`),
  ];
}

/**
 * @param {Release} release
 * @param {string} query
 * @param {Stage[]} stages
 * @param {Status} status
 */
function card(release, query, stages, status) {
  const { id, commit, halt, is_edit: isEdit, seen_at: seenAt } = release;
  const { now } = status;
  const unfinished = release.clusters.filter(wasCutShort);
  const earlier = release.commits.find((it) => it.id !== commit && isCommit(it.id, query));
  return h("section", { key: id, class: `release card ${halt ? "is-halted" : ""}`, "aria-label": "Release" },
    h("header", {},
      h("h2", {}, isEdit ? "Registry edit " : "Commit ", revision(id), reach(release)),
      halt && badge({ label: "Halted", tone: "bad", icon: "pause" })),
    // An edit's subject only repeats its list of edits.
    !(isEdit && release.edits.length > 0) && h("p", { class: "subject" }, release.subject),
    h("p", { class: "byline" },
      release.author && h("span", {}, `by ${release.author}`),
      isEdit && h("span", {}, "on commit ", revisionLink(commit)),
      earlier && h("span", {}, "brought ", revision(earlier.id), " in the same push"),
      seenAt
        ? h("span", {}, "first seen ", relative(seenAt, now))
        : h("span", {}, "The history lacks it, so it is unknown which later releases include it.")),
    orderButtons([[halt ? "resume" : "halt", id]]),
    h("ul", { class: "standings" }, stageLines(release, stages, status)),
    part("Errors", errors(release.clusters, now)),
    part("Unfinished", unfinished.length > 0 && [
      h("p", {}, "The update to it was preempted or stopped on ", names(unfinished), "."),
      h("p", { class: "faint" }, unfinished[0].detail),
    ]),
    part("Orders", release.orders.length > 0 && folded(orderList(release.orders, now), OPEN_ITEMS, "earlier order")),
    part("Edits", release.edits.length > 0 &&
      folded(release.edits.map((edit) => h("li", {}, h("code", {}, edit))), OPEN_ITEMS, "more edit")),
    part("Commits", release.commits.length > 1 && folded(release.commits.map((it) =>
      h("li", { key: it.id }, revision(it.id), ` ${it.subject}`, it.author && h("small", {}, ` by ${it.author}`))),
    OPEN_ITEMS, "more commit")));
}

/**
 * @param {string} title
 * @param {Child[] | false} content
 */
function part(title, content) {
  return content && h("section", { key: title, "aria-label": title }, h("h3", {}, title), h("div", {}, content));
}

/** @param {Release} release */
function reach({ clusters, tracks, counts: { total, having } }) {
  const running = clusters.filter(({ has, track }) => has === "runs" && tracks.includes(track)).length;
  const share = `${number(having)} of ${count(total, "cluster")}`;
  if (running === having) return ` runs on ${share}`;
  return ` is on ${share}, ${running > 0 ? `${number(having - running)} of them ` : ""}through a later release`;
}

/**
 * @param {Release} release
 * @param {Stage[]} stages
 * @param {Status} status
 */
function stageLines(release, stages, status) {
  const its = stages.filter(({ track }) => release.tracks.includes(track));
  return its.map((stage) => {
    const clusters = release.clusters.filter((it) => it.stage === stage.stage && it.track === stage.track);
    const having = clusters.filter(({ has }) => has !== "lacks").length;
    const { look, detail, holds } = standing(release, stage, clusters, status);
    return h("li", { key: `${stage.track}\n${stage.stage}` },
      h("b", {},
        h("a", { href: link({ ...NO_FILTERS, stage: stage.stage, track: stage.track }) }, stage.stage),
        release.tracks.length > 1 && h("small", {}, ` ${stage.track}`)),
      badge(look, "mark"),
      h("span", { class: "share" }, `${number(having)} of ${number(clusters.length)}`),
      h("div", { class: "faint" }, h("p", {}, detail), holds));
  });
}

/** @param {ReleaseCluster[]} clusters */
function names(clusters) {
  return [
    ...clusters.slice(0, MOST_NAMES).flatMap((cluster, at) =>
      [at > 0 && ", ", h("a", { href: link({ cluster: cluster.id }) }, nameOf(cluster))]),
    clusters.length > MOST_NAMES && ` and ${number(clusters.length - MOST_NAMES)} more`,
  ];
}

/**
 * Each error once, with its clusters. The commonest comes first.
 * @param {ReleaseCluster[]} clusters
 * @param {string} now
 */
function errors(clusters, now) {
  /** @type {Map<string, ReleaseCluster[]>} */
  const groups = new Map();
  for (const cluster of clusters) {
    if (cluster.error) groups.set(cluster.error, groups.get(cluster.error) ?? []).get(cluster.error)?.push(cluster);
  }
  const items = [...groups].sort(([, a], [, b]) => b.length - a.length).slice(0, MOST_ERRORS).map(([error, failed]) => {
    const latest = failed.flatMap(({ at }) => at ?? []).sort().at(-1);
    return h("li", { key: error, class: "message bad" },
      h("p", {}, prose(error)),
      h("small", {}, "on ", names(failed), latest && [", ", relative(latest, now)]));
  });
  return items.length > 0 && [
    ...folded(items, OPEN_ITEMS, "more error"),
    groups.size > MOST_ERRORS && h("small", {}, `The table has ${count(groups.size - MOST_ERRORS, "other error")}.`),
  ];
}
