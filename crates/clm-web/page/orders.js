// The latest orders.

import { h } from "./dom.js";
import { moment } from "./format.js";
import { badge, relative, revisionLink } from "./widgets.js";

/** @import {Order} from "./types.js" */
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
 * @param {Order[]} orders Oldest first.
 * @param {string} now
 */
export function recentOrders(orders, now) {
  return orders.length > 0 && h("section", { class: "orders" },
    h("h2", {}, "Recent orders"),
    h("ol", {}, orders.slice(-MOST_ORDERS).reverse().map((order) =>
      h("li", { key: order.at },
        badge(VERBS[order.order], "mark"),
        h("span", {},
          revisionLink(order.revision.id),
          order.stage && ` in ${order.stage}`,
          order.to && [" to ", revisionLink(order.to.id)],
          order.fixed_by && [" in ", revisionLink(order.fixed_by.id)],
          order.until && ` until ${moment(order.until)}`,
          order.unproven && ", without proof",
          h("span", { class: "faint" }, order.by && ` by ${order.by}`, `: ${order.reason}`)),
        relative(order.at, now)))));
}
