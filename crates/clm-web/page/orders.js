// The latest orders.

import { h } from "./dom.js";
import { moment } from "./format.js";
import { badge, relative, revisionLink } from "./widgets.js";

/** @import {Order, Revision} from "./types.js" */
/** @import {Look} from "./vocabulary.js" */

const MOST_ORDERS = 8;

/** @type {Record<Order["order"], Look>} */
const VERBS = {
  approve: { label: "Approved", tone: "good", icon: "check" },
  halt: { label: "Halted", tone: "bad", icon: "pause" },
  resume: { label: "Resumed", tone: "busy", icon: "arrow" },
  fix: { label: "Fixed", tone: "good", icon: "check" },
  rollback: { label: "Rolled back", tone: "bad", icon: "turn" },
  override: { label: "Overrode", tone: "warn", icon: "alert" },
};

/**
 * The id of its release.
 * @param {Revision} revision
 */
export function releaseOf({ id, name }) {
  return name ?? id;
}

/**
 * @param {Order[]} orders Oldest first.
 * @param {string} now
 */
export function recentOrders(orders, now) {
  return orders.length > 0 && h("section", { class: "orders" },
    h("h2", {}, "Recent orders"),
    h("ol", {}, orderList(orders.slice(-MOST_ORDERS), now)));
}

/**
 * An item for each, newest first.
 * @param {Order[]} orders Oldest first.
 * @param {string} now
 */
export function orderList(orders, now) {
  return orders.toReversed().map((order) =>
    h("li", { key: order.at, class: "order" },
      badge(order.is_revert ? { ...VERBS.fix, label: "Reverted" } : VERBS[order.order], "mark"),
      h("span", {},
        revisionLink(releaseOf(order.revision)),
        order.stage && ` in ${order.stage}`,
        order.to && [" to ", revisionLink(releaseOf(order.to))],
        order.fixed_by && [" in ", revisionLink(releaseOf(order.fixed_by))],
        order.until && ` until ${moment(order.until)}`,
        order.unproven && ", without proof",
        h("span", { class: "faint" }, order.by && ` by ${order.by}`, `: ${order.reason}`)),
      relative(order.at, now)));
}
