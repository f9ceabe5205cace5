// The search field, and the controls above and below the table.

import { byId, h, render } from "./dom.js";
import { count, number } from "./format.js";
import { looksLikeCommit, queryOf } from "./query.js";
import { go, link, NO_FILTERS } from "./route.js";
import { reasonLabel, STATES } from "./vocabulary.js";
import { icon } from "./widgets.js";

/** @import {Search} from "./releases.js" */
/** @import {Route} from "./route.js" */
/** @import {Row} from "./types.js" */

/**
 * @typedef {object} Rows
 * @property {Row[]} all
 * @property {Row[]} found By the search.
 * @property {Row[]} narrowed By every filter but the state.
 * @property {Row[]} shown By all of them.
 * @property {Row[]} drawn What the table has, which lags while it is pointed at.
 */

const search = /** @type {HTMLInputElement} */ (byId("search"));
const select = (/** @type {string} */ id) => /** @type {HTMLSelectElement} */ (byId(id));

export function listen() {
  // One search is one step in the browser's history, however many keys it takes.
  let typed = "";
  search.addEventListener("blur", () => (typed = ""));
  search.addEventListener("input", () => {
    const isCovered = byId("main").offsetParent === null;
    go({ q: search.value, ...(isCovered && { cluster: "" }) }, typed === location.href ? "replaceState" : "pushState");
    typed = location.href;
  });
  for (const key of ["track", "stage", "reason"]) {
    select(key).addEventListener("change", () => go({ [key]: select(key).value }));
  }
}

/**
 * @param {Route} route
 * @param {Rows} rows
 * @param {string[]} stages
 * @param {Search | undefined} answer To the search, once it has come.
 */
export function drawFilters(route, rows, stages, answer) {
  const { all, narrowed, shown, drawn } = rows;
  if (search.value !== route.q) search.value = route.q;

  /** @param {string} state @param {string} label @param {number} size */
  const chip = (state, label, size, look = Object.entries(STATES).find(([name]) => name === state)?.[1]) =>
    h("a", { href: link({ state }), class: size ? look?.tone : "is-empty", "aria-current": route.state === state },
      look && icon(look.icon), label, " ", h("b", {}, number(size)));
  const chips = [
    chip("", "All", narrowed.length),
    ...Object.entries(STATES).map(([state, { label }]) =>
      chip(state, label, narrowed.filter((row) => row.state === state).length)),
  ];
  for (const id of ["states", "counts"]) render(byId(id), chips);

  const tracks = [...new Set(all.map((row) => row.track))].sort();
  select("track").hidden = tracks.length < 2 && !route.track;
  offer("track", "All channels", tracks, route.track);
  offer("stage", "All stages", stages, route.stage);
  offer("reason", "Any reason", all.map((row) => row.reason ?? "").sort(), route.reason, reasonLabel);

  const isFiltered = Object.entries(route).some(([key, value]) => value && key in NO_FILTERS);
  render(byId("tally"),
    drawn.length === 0 && h("p", { key: "empty", class: "empty" }, emptiness(rows, route, answer)),
    drawn.some((row, at) => row.id !== shown.at(at)?.id) &&
      h("p", { key: "held" }, "The rows keep their places until the pointer leaves them."),
    isFiltered && h("p", {},
      `${number(shown.length)} of ${count(all.length, "cluster")} · `,
      h("a", { href: link(NO_FILTERS) }, "Clear filters")));
}

/**
 * @param {Rows} rows
 * @param {Route} route
 * @param {Search | undefined} answer
 */
function emptiness({ all, found }, route, answer) {
  const query = queryOf(route);
  if (all.length === 0) return ["There are no clusters to show."];
  if (query && found.length > 0) {
    return [
      `The filters hide the ${count(found.length, "cluster")} that the search found. `,
      h("a", { href: link({ ...NO_FILTERS, q: route.q }) }, "Search without filters"),
    ];
  }
  if (answer?.found.length) return ["No cluster has this release, and none failed on it."];
  if (!looksLikeCommit(query) || answer?.fault) return ["No cluster matches."];
  return [answer ? "No cluster matches, and no release in the controller's history does." : "Searching…"];
}

/**
 * @param {string} id
 * @param {string} any The label for no filter.
 * @param {string[]} values
 * @param {string} chosen
 * @param {(value: string) => string} label
 */
function offer(id, any, values, chosen, label = String) {
  const element = select(id);
  // A list that is open must not shift under the pointer.
  if (element === document.activeElement && element.value === chosen) return;
  render(element, [...new Set(["", ...values, chosen])].map((value) =>
    h("option", { key: value, value }, value ? label(value) : any)));
  element.value = chosen;
}
