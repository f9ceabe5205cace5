// Says what keeps a stage's clusters from its target.

import { h } from "./dom.js";
import { count } from "./format.js";
import { holdsOf } from "./lanes.js";
import { link, NO_FILTERS } from "./route.js";
import { reasonLabel } from "./vocabulary.js";
import { prose, relative } from "./widgets.js";

/** @import {Stage} from "./lanes.js" */

/**
 * A line for each reason, which leads to its clusters.
 * @param {Stage} stage
 * @param {string} now
 */
export function holdNotes(stage, now) {
  return [...holdsOf(stage)].map(([reason, rows]) => {
    const { detail } = rows[0];
    const isShared = reason !== "drain" && rows.every((row) => row.detail === detail);
    const ends = [...new Set(rows.flatMap((row) => (row.state === "waiting" && row.until) || []))].sort();
    const filters = { ...NO_FILTERS, stage: stage.stage, track: stage.track, reason: reason === "drain" ? "" : reason };
    const label = reason === "drain" ? "pods block a drain" : reasonLabel(reason);
    return h("p", { key: `hold ${reason}`, class: "hold" },
      h("a", { href: link(filters) }, count(rows.length, "cluster")),
      ": ",
      isShared && detail ? prose(detail) : label,
      ends.length > 0 && [ends.length > 1 ? ". The first wait ends " : ". That ends ", relative(ends[0], now)]);
  });
}
