// How the controller itself is doing.

import { h } from "./dom.js";
import { moment, words } from "./format.js";
import { badge, notice, prose, relative } from "./widgets.js";

/** @import {Fault, Reading} from "./api.js" */
/** @import {Status} from "./types.js" */
/** @import {Look} from "./vocabulary.js" */

/**
 * Nothing in a banner ticks, since a screen reader announces each change.
 * @param {Status | undefined} status
 * @param {Fault | undefined} fault
 */
export function banners(status, fault) {
  if (fault) {
    const shown = status ? ` What you see is from ${moment(status.now)}.` : "";
    return [notice({ label: fault.headline, tone: "bad", icon: "cross" },
      `${fault.message} This page keeps trying.${shown}`)];
  }
  if (!status) return [];
  return [
    status.standby && notice({ label: "This replica is a standby.", tone: "warn", icon: "pause" },
      "It knows of no leader to ask, and so shows no clusters. On the leader, the metric clm_leader is 1."),
    !status.standby && !status.ready && notice({ label: "The controller is not ready.", tone: "warn", icon: "clock" },
      "No update starts until the registry and the sources have each answered."),
    ...Object.entries(status.problems).map(([part, problem]) =>
      notice({ label: `${words(part)} problem:`, tone: "bad", icon: "alert" }, prose(problem))),
  ];
}

/**
 * @param {Reading | undefined} reading
 * @param {Fault | undefined} fault
 */
export function vitals(reading, fault) {
  /** @type {Look} */
  const contact = fault
    ? { label: "Offline", tone: "bad", icon: "cross" }
    : { label: "Live", tone: "good", icon: "check" };
  if (!reading) return [badge(fault ? contact : { label: "Connecting", tone: "idle", icon: "clock" })];
  const { status } = reading;
  return [
    ...Object.entries(status.last_polls).map(([source, at]) =>
      h("span", { key: source, class: "vital poll" }, `${words(source)} read `, relative(at, status.now))),
    !status.standby &&
      h("span", { key: "workers", class: "vital" }, "Workers ",
        h("b", {}, `${status.busy_workers} of ${status.workers}`)),
    badge(contact),
  ];
}
