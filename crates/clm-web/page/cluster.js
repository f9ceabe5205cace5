// One cluster in full.

import { h } from "./dom.js";
import { blockers, drainList } from "./drains.js";
import { drifted, driftList } from "./drift.js";
import { count, duration, moment, revisionOf, words } from "./format.js";
import { pools } from "./nodes.js";
import { nameOf } from "./query.js";
import { link } from "./route.js";
import { needsPerson, stateLook, waitLabel } from "./vocabulary.js";
import { age, badge, fact, icon, journey, notice, prose, relative, revisionLink } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Cluster, Ending, Outcome, Progress} from "./types.js" */
/** @import {Look} from "./vocabulary.js" */

const PHASES = ["render", "stacks", "control_plane", "workers", "manifests", "removal"];

/** @type {Record<Outcome, Look>} */
const OUTCOMES = {
  succeeded: { label: "Succeeded", tone: "good", icon: "check" },
  failed: { label: "Failed", tone: "bad", icon: "cross" },
  preempted: { label: "Preempted", tone: "idle", icon: "arrow" },
  stopped: { label: "Stopped", tone: "warn", icon: "pause" },
  paused: { label: "Paused", tone: "idle", icon: "pause" },
  deferred: { label: "Deferred", tone: "idle", icon: "clock" },
};

const PLACES = {
  held: "",
  left: "While it waits it takes no worker, so that other clusters can go ahead.",
  wanted: "It gave up its worker while it waited, and goes on once one is free.",
};

/**
 * @param {string} name
 * @param {Child} [state]
 */
function heading(name, state) {
  return h("header", {},
    h("h2", {}, name),
    state,
    h("a", { class: "close", href: link({ cluster: "" }), "aria-label": "Close", title: "Close (Esc)" },
      icon("cross")));
}

/**
 * @param {string} name
 * @param {string} why
 */
export function absentCluster(name, why) {
  return [heading(name), h("p", { class: "faint" }, why)];
}

/**
 * @param {Cluster} cluster
 * @param {string} now
 */
export function clusterView(cluster, now) {
  const { update, status } = cluster;
  const progress = update ?? cluster.last_update;
  const ending = update ? undefined : cluster.history.at(-1);
  // The drains of an update that has ended matter only if they may be why it failed, and their clocks have stopped.
  const drains = (update || ending?.outcome === "failed" ? progress?.drains : null) ?? [];
  const then = ending?.at ?? now;
  const pods = blockers(drains, then);
  const isHalted = cluster.waiting?.reason === "halt";
  return [
    heading(nameOf(cluster), badge(stateLook(cluster, drifted(cluster.drift)))),
    h("dl", { class: "facts" },
      nameOf(cluster) !== cluster.id && fact("Id", cluster.id),
      fact("Revision", h("span", { class: "journey" },
        journey(revisionOf(status.current_version), isHalted ? null : revisionOf(cluster.desired_version)))),
      hasEdits(cluster) && fact("Release", h("span", { class: "journey" },
        journey(cluster.release, isHalted ? null : cluster.desired_release))),
      fact("Stage", cluster.stage || "none"),
      cluster.environment && cluster.environment !== cluster.stage && fact("Environment", cluster.environment),
      cluster.track && fact("Channel", cluster.track),
      cluster.outdated_since && fact("Outdated for", age(cluster.outdated_since, now))),
    // The blocking pods say it better.
    !(cluster.waiting?.reason === "drain" && pods.length) && wait(cluster, now),
    section("Problems", messages(
      status.problems.map(({ title, detail }) => (detail ? `${title}: ${detail}` : title)).reverse(), "bad")),
    section("Drift", update ? [] : driftList(cluster.drift),
      cluster.drift.checked_at ? ["checked ", relative(cluster.drift.checked_at, now)] : false),
    progress && section(update ? "Update" : "Last update", [
      stepper(progress, cluster.action, ending),
      update && PLACES[update.place] && h("p", { class: "place faint" }, PLACES[update.place]),
    ],
      update ? ["running for ", age(update.started, now), " · last step ", relative(update.last_step, now)]
        : ending && [`${ending.outcome} `, relative(ending.at, now)]),
    section(update ? "Blocking pods" : "Pods that were blocking", pods),
    progress && section("Nodes", pools(progress), !update && ["as the last update left them"]),
    section("Drains", drainList(drains, then), !update && ["as the last update left them"]),
    section("Warnings", messages(progress?.warnings ?? [], "warn")),
    section("History", [history(cluster.history, now)]),
  ];
}

/**
 * Whether it runs or wants a release that is a registry edit, and so has an id other than its commit's.
 * @param {Cluster} cluster
 */
function hasEdits({ release, status, desired_release: desired, desired_version: version }) {
  return (release && release !== revisionOf(status.current_version)) || (desired && desired !== revisionOf(version));
}

/**
 * Nothing, if it has no content.
 * @param {string} title
 * @param {Child[]} content
 * @param {Child[] | false} [aside]
 */
function section(title, content, aside) {
  return content.length > 0 && h("section", { key: title, "aria-label": title },
    h("div", { class: "section-head" }, h("h3", {}, title), aside && h("small", {}, aside)),
    content);
}

/**
 * @param {Cluster} cluster
 * @param {string} now
 */
function wait({ waiting, state }, now) {
  if (!waiting) return null;
  const { reason, detail, until } = waiting;
  const tone = state === "failed" ? "bad" : needsPerson(reason) ? "warn" : state === "updating" ? "busy" : "idle";
  const label = waitLabel(state, reason);
  return notice({ label, tone, icon: tone === "bad" || tone === "warn" ? "alert" : "clock" },
    h("p", {}, prose(detail)),
    until && h("small", {},
      state === "updating" ? "At most until " : "Until ", moment(until), ", ", relative(until, now)));
}

/**
 * @param {Progress} progress
 * @param {string} action
 * @param {Ending | undefined} ending How it ended, if it has.
 */
function stepper({ phase }, action, ending) {
  const isAlone = !PHASES.includes(phase) || (ending?.action ?? action) === "decommission";
  const phases = isAlone ? [phase] : PHASES;
  const at = ending?.outcome === "succeeded" ? phases.length : phases.indexOf(phase);
  /** @type {Look} */
  const here = ending ? OUTCOMES[ending.outcome] : { label: "Under way", tone: "busy", icon: "turn" };
  return h("ol", { class: "stepper" }, phases.map((name, place) => {
    /** @type {Look | null} */
    const look = place < at ? { label: "Done", tone: "good", icon: "check" } : place === at ? here : null;
    return h("li", { class: look?.tone, "aria-current": place === at && "step" },
      h("span", { class: "dot" }, look && icon(look.icon)),
      words(name),
      look && h("span", { class: "unseen" }, `: ${look.label}`));
  }));
}

/**
 * @param {string[]} texts
 * @param {"bad" | "warn"} tone
 */
function messages(texts, tone) {
  return texts.map((text) => h("p", { class: `message ${tone}` }, prose(text)));
}

/**
 * @param {Ending[]} endings
 * @param {string} now
 */
function history(endings, now) {
  if (endings.length === 0) return h("p", { class: "faint" }, "No update has ended yet.");
  return h("ol", { class: "history" }, endings.toReversed().map((ending) =>
    h("li", { key: ending.at },
      badge(OUTCOMES[ending.outcome], "mark"),
      h("span", {}, `${ending.action} `, ending.release && revisionLink(ending.release),
        h("span", { class: "faint" },
          ` took ${duration(ending.seconds)}`, ending.attempts > 1 && `, ${count(ending.attempts, "attempt")}`)),
      relative(ending.at, now),
      ending.detail && ending.detail !== ending.error && h("small", {}, prose(ending.detail)),
      ending.error && h("small", { class: "error" }, prose(ending.error)))));
}
