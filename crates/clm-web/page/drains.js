// The drains of an update, and the pods that hold them.

import { h } from "./dom.js";
import { between, count, moment } from "./format.js";
import { age, bar, folded, icon, relative } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Blocker, Drain} from "./types.js" */

/** The others are folded away. */
const OPEN_BLOCKERS = 5;

const LASTING_CAUSES = new Set(["several_budgets", "do_not_disrupt", "local_volumes", "needs_flag"]);

/**
 * Waiting does not help. Someone has to change something.
 * @param {Blocker} blocker
 */
function isLasting(blocker) {
  return blocker.cause === "budget" ? blocker.never_allows : LASTING_CAUSES.has(blocker.cause);
}

/**
 * @param {Blocker} blocker
 * @returns {Child[]}
 */
function cause(blocker) {
  switch (blocker.cause) {
    case "budget":
      return [
        "Budget ", h("code", {}, blocker.budget), ` has ${blocker.healthy} healthy and requires ${blocker.required}.`,
        blocker.never_allows && h("b", {}, " It can never allow an eviction."),
      ];
    case "several_budgets":
      return ["It is under the budgets ", h("code", {}, blocker.budgets.join(", ")), ". Kubernetes allows only one."];
    case "do_not_disrupt":
      return ["It or its node has the annotation ", h("code", {}, "karpenter.sh/do-not-disrupt"), "."];
    case "job":
      return [`Its Job may run until ${moment(blocker.until)}.`];
    case "replacement":
      return ["Its replacement is not ready yet."];
    case "workload":
      return [
        h("code", {}, blocker.workload),
        ` has ${count(blocker.ready, "Ready pod")}, and with no budget its strategy requires ${blocker.required}.`,
      ];
    case "local_volumes":
      return [
        "Its local data in ", h("code", {}, blocker.volumes.join(", ")), " would be lost with the machine. The item ",
        h("code", {}, "allow_local_volume_loss"), " allows that.",
      ];
    case "needs_flag":
      return ["It is evicted only with ", h("code", {}, blocker.flag), "."];
    case "terminating":
      return blocker.finalizers.length === 0
        ? ["It was deleted, and has yet to end."]
        : ["It was deleted, and is held by ", h("code", {}, blocker.finalizers.join(", ")), "."];
    case "refused":
      return [`The eviction was refused: ${blocker.message}`];
  }
}

/**
 * What will end the wait if nothing else does.
 * @param {Blocker} blocker
 * @param {string} now
 * @returns {Child[]}
 */
function outlook({ forced_at: forcedAt, waits_until: waitsUntil }, now) {
  if (forcedAt) {
    return between(now, forcedAt) >= 1
      ? [" Forcing takes it ", relative(forcedAt, now), " at the earliest."]
      : [" Forcing may take it now."];
  }
  // A roll can wait past this time for a replacement that is starting.
  return waitsUntil && between(now, waitsUntil) >= 1 ? [" The wait runs out ", relative(waitsUntil, now), "."] : [];
}

/**
 * Those that need a person come first, and then the oldest.
 * @param {Drain[]} drains
 * @param {string} now
 */
export function blockers(drains, now) {
  const items = drains
    .flatMap(({ node, blockers: pods }) => pods.map((blocker) => ({ node, blocker })))
    .sort(({ blocker: a }, { blocker: b }) => Number(isLasting(b)) - Number(isLasting(a)) || between(b.since, a.since))
    .map(({ node, blocker }) =>
      h("li", { key: blocker.pod, class: `blocker ${isLasting(blocker) ? "warn" : "idle"}` },
        h("div", { class: "blocker-head" },
          icon(isLasting(blocker) ? "alert" : "clock"),
          h("code", {}, blocker.pod),
          h("span", {}, "for ", age(blocker.since, now))),
        h("p", {}, cause(blocker), outlook(blocker, now)),
        h("small", {}, "on ", node)));
  return items.length === 0 ? [] : folded(items, OPEN_BLOCKERS, "more pod");
}

/**
 * @param {Drain[]} drains
 * @param {string} now
 */
export function drainList(drains, now) {
  return drains.length === 0 ? [] : [h("ul", {}, drains.map((drain) => {
    const left = `${count(drain.pods_left, "pod")} left`;
    const text = {
      starting: "listing its pods",
      evicting: left,
      detaching: "detaching volumes",
      drained: "drained",
      timed_out: `timed out, ${left}`,
      forbidden: "lacks the rights",
    }[drain.stage];
    return h("li", { key: drain.node, class: "drain" },
      h("code", {}, drain.node),
      bar([["good", drain.pods_gone], ["rest", drain.pods_left]]),
      h("span", {}, text),
      h("small", {}, "Began ", relative(drain.started, now),
        drain.stage === "evicting" && [", times out ", relative(drain.deadline, now)]));
  }))];
}
