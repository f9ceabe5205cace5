// How a cluster's objects differ from the release that it has.

import { h } from "./dom.js";
import { count } from "./format.js";
import { prose } from "./widgets.js";

/** @import {Drift} from "./types.js" */

/**
 * How many objects are missing or changed. The others are only reported.
 * @param {Drift} drift
 */
export function drifted({ counts }) {
  return (counts.missing ?? 0) + (counts.changed ?? 0);
}

/**
 * Nothing, if there is nothing to tell.
 * @param {Drift} drift
 */
export function driftList(drift) {
  const { objects, counts, repaired, held, error } = drift;
  const unnamed = Object.values(counts).reduce((sum, size) => sum + size, 0) - objects.length;
  const note = (/** @type {string} */ text) => h("p", { class: "faint" }, text);
  return [
    error && h("p", { class: "message bad" }, prose(error)),
    held && drifted(drift) > 0 && note(`Nothing is repaired while ${held}.`),
    ...objects.map(({ object, state, detail }) =>
      h("p", { key: object, class: ["missing", "changed"].includes(state) ? "message warn" : "message idle" },
        h("b", {}, object), " ", prose(detail))),
    unnamed > 0 && note(`And ${count(unnamed, "more object")}.`),
    repaired.length > 0 && note(`Repaired: ${repaired.join(", ")}.`),
  ].filter(Boolean);
}
