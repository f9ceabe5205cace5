// The columns of the fleet table, and one cluster's cells.

import { h } from "./dom.js";
import { count, short, words } from "./format.js";
import { nameOf } from "./query.js";
import { link } from "./route.js";
import { needsPerson, stateLook, waitLabel } from "./vocabulary.js";
import { age, badge, bar, icon, journey, relative } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {ListedRow} from "./query.js" */
/** @import {Row} from "./types.js" */

const COLUMNS = Object.entries({
  name: "Cluster",
  stage: "Stage",
  state: "State",
  revision: "Revision",
  attention: "Attention",
  outdated: "Outdated",
});

/** @param {string} sort */
export function headings(sort) {
  const active = sort.replace(/^-/, "") || "attention";
  const isReversed = sort.startsWith("-");
  return h("div", { role: "row", class: "row", "aria-rowindex": 1 }, COLUMNS.map(([column, label]) => {
    const isActive = column === active;
    const order = isActive && (isReversed ? "descending" : "ascending");
    return h("div", { role: "columnheader", class: `of-${column}`, "aria-sort": order },
      h("a", { href: link({ sort: isActive && !isReversed ? `-${column}` : column }) },
        label, isActive && icon(isReversed ? "up" : "down")));
  }));
}

/**
 * @param {ListedRow} row
 * @param {string} now
 * @param {boolean} isTabStop
 */
export function cells(row, now, isTabStop) {
  /** @type {Record<string, Child[]>} */
  const content = {
    name: [
      h("a", { href: link({ cluster: row.id }), title: row.id, tabindex: isTabStop ? 0 : -1 }, nameOf(row)),
      nameOf(row) !== row.id && h("small", {}, h("bdi", {}, row.id)),
    ],
    stage: [h("span", {}, row.stage)],
    state: [badge(stateLook(row, row.drifted_objects), "mark")],
    revision: [h("span", { class: "journey" }, change(row))],
    attention: attention(row, now),
    outdated: [row.outdated_since && age(row.outdated_since, now)],
  };
  return COLUMNS.map(([column]) => h("div", { role: "cell", class: `of-${column}` }, content[column]));
}

/** @param {Row} row */
function change({ revision, target, release, desired_release: desired, reason }) {
  // It is not heading for what is halted.
  if (reason === "halt") return journey(revision, null);
  const isEdit = revision === target && release && desired && desired !== release;
  if (!isEdit) return journey(revision, target);
  return [...journey(revision, target), icon("arrow"), h("span", { title: `Registry edit ${short(desired)}` }, "edit")];
}

/**
 * @param {ListedRow} row
 * @param {string} now
 */
function attention(row, now) {
  const small = (/** @type {string | null} */ text) => text && h("small", { title: text }, text);
  const { match } = row;
  if (match?.error) {
    const label = `Failed on ${short(match.release)}`;
    return [h("span", { class: "headline" }, badge({ label, tone: "bad", icon: "alert" }, "mark")), small(match.error)];
  }
  if (match?.gotAt && row.state === "up_to_date") {
    return [h("span", { class: "faint" }, `Got ${short(match.release)} `, relative(match.gotAt, now))];
  }
  return [headline(row, now), small(row.detail)];
}

/**
 * @param {Row} row
 * @param {string} now
 */
function headline(row, now) {
  const { reason, old_nodes: old, new_nodes: fresh } = row;
  const label = row.blocked_pods
    ? `${count(row.blocked_pods, "pod")} blocking`
    : reason ? waitLabel(row.state, reason) : words(row.phase ?? "");
  const isUrgent = row.state === "failed" || row.blocked_pods > 0 || needsPerson(reason);
  return h("span", { class: "headline" },
    isUrgent && label
      ? badge({ label, tone: row.state === "failed" ? "bad" : "warn", icon: "alert" }, "mark")
      : h("span", {}, label),
    row.state !== "updating" && row.until &&
      h("span", { key: "until", class: "faint" }, "ends ", relative(row.until, now)),
    row.state === "updating" && old > 0 && h("span", { key: "nodes", class: "nodes-left" },
      bar([["good", fresh], ["rest", old]]), `${old} old`));
}
