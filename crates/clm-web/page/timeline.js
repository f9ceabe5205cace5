// The releases, newest first.

import { h } from "./dom.js";
import { count, number } from "./format.js";
import { badge, bar, folded, relative, revisionLink } from "./widgets.js";

/** @import {Releases} from "./releases.js" */
/** @import {ReleaseSummary, Status} from "./types.js" */

const OPEN_RELEASES = 6;

/**
 * @param {Releases} releases
 * @param {Status} status
 * @param {string[]} chosen The ids that the search has found.
 */
export function timeline({ list = [], fault }, status, chosen) {
  const hasTracks = new Set(list.flatMap(({ tracks }) => tracks)).size > 1;
  const items = list.map((release) => entry(release, status, hasTracks, chosen.includes(release.id)));
  return (items.length > 0 || fault) && h("section", { class: "timeline", "aria-label": "Timeline" },
    h("h2", {}, "Releases"),
    fault && h("p", { class: "faint" }, `They cannot be read now. ${fault.message}`),
    folded(items, OPEN_RELEASES, "older release"));
}

/**
 * @param {ReleaseSummary} release
 * @param {Status} status
 * @param {boolean} hasTracks
 * @param {boolean} isChosen
 */
function entry(release, { stages, now }, hasTracks, isChosen) {
  const { id, halt, seen_at: seenAt, clusters: { total, having, failed } } = release;
  const targeting = [...new Set(stages.filter(({ target }) => target === id).map(({ stage }) => stage))];
  const isAwaited = stages.some((stage) => stage.awaiting_approval === id);
  const tone = halt ? "bad" : isAwaited ? "warn" : having === 0 ? "idle" : having < total ? "busy" : "good";
  const source = [release.author, hasTracks && release.tracks.join(", ")];
  return h("li", { key: id, class: tone, "aria-current": isChosen },
    h("div", { class: "timeline-head" },
      revisionLink(id),
      h("small", {}, source.filter(Boolean).join(" · ")),
      seenAt && relative(seenAt, now)),
    h("p", {}, release.subject),
    h("div", { class: "timeline-reach" },
      bar([[halt ? "bad" : "good", having], ["rest", total - having]]),
      h("span", {}, `on ${number(having)} of ${number(total)}`),
      halt && badge({ label: "Halted", tone: "bad", icon: "pause" }, "mark"),
      isAwaited && badge({ label: "Needs approval", tone: "warn", icon: "alert" }, "mark"),
      failed > 0 && badge({ label: `Failed on ${count(failed, "cluster")}`, tone: "bad", icon: "cross" }, "mark")),
    targeting.length > 0 && h("small", {}, `Target of ${targeting.join(", ")}`));
}
