// Where one release stands in one stage.

import { count } from "./format.js";
import { holdNotes } from "./holds.js";
import { rollbackOf, targetLook } from "./lanes.js";
import { releaseOf } from "./orders.js";
import { prose, revisionLink } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Stage} from "./lanes.js" */
/** @import {Release, ReleaseCluster, Status} from "./types.js" */
/** @import {Look} from "./vocabulary.js" */

/** @typedef {{look: Look, detail?: Child[], holds?: Child[]}} Standing */

/** @type {Look} */
const HALTED = { label: "Halted", tone: "bad", icon: "pause" };
/** @type {Look} */
const NOT_YET = { label: "Not here yet", tone: "idle", icon: "clock" };
/** @type {Look} */
const REPLACED = { label: "Being replaced", tone: "idle", icon: "arrow" };

/**
 * Its update to the release was given up, with no error. It may have been stuck.
 * @param {ReleaseCluster} cluster
 */
export function wasCutShort({ outcome, error, is_updating: isUpdating }) {
  return (outcome === "preempted" || outcome === "stopped") && !error && !isUpdating;
}

/**
 * @param {Release} release
 * @param {Stage} stage
 * @param {ReleaseCluster[]} clusters The stage's.
 * @param {Status} status
 * @returns {Standing}
 */
export function standing(release, stage, clusters, status) {
  const relation = release.stages.find((it) => it.stage === stage.stage && it.track === stage.track)?.target;
  const having = clusters.filter(({ has }) => has !== "lacks").length;
  const holds = holdNotes(stage, status.now);
  const rollback = rollbackOf(stage, status.orders);
  const from = rollback && releaseOf(rollback.revision);
  if (stage.target === release.id) return { ...asTarget(release, stage, from), holds };
  if (from === release.id) return { ...leaving(stage, having), holds: having > 0 ? holds : [] };
  if (stage.target && relation === "includes") return included(release, stage.target, having === clusters.length);
  if (having > 0 && stage.pinned) return { ...leaving(stage, having), holds };
  if (having > 0) return { look: release.halt ? HALTED : REPLACED, holds };
  return outside(release, stage, status);
}

/**
 * @param {Release} release
 * @param {Stage} stage
 * @param {string | undefined} from What the stage is rolled back from.
 * @returns {Standing}
 */
function asTarget(release, stage, from) {
  if (release.halt) return { look: HALTED };
  if (!stage.pinned) return { look: targetLook(stage), detail: prose(stage.proving?.detail ?? "") };
  const isDone = stage.members.every((row) => row.release === release.id);
  return {
    look: isDone
      ? { label: "Restored", tone: "good", icon: "check" }
      : { label: "Being restored", tone: "busy", icon: "turn" },
    detail: from ? ["The stage goes back to it from ", revisionLink(from), "."] : [],
  };
}

/**
 * A rollback takes it out of the stage.
 * @param {Stage} stage
 * @param {number} having
 * @returns {Standing}
 */
function leaving({ target }, having) {
  const to = target && revisionLink(target);
  if (having === 0) {
    return { look: { label: "Rolled back", tone: "bad", icon: "turn" }, detail: ["The stage is back on ", to, "."] };
  }
  return {
    look: { label: "Rolling back", tone: "bad", icon: "turn" },
    detail: [`It is still on ${count(having, "cluster")}. The stage goes back to `, to, "."],
  };
}

/**
 * @param {Release} release
 * @param {string} target
 * @param {boolean} isEverywhere
 * @returns {Standing}
 */
function included({ halt, counts, clusters }, target, isEverywhere) {
  const isGood = isEverywhere && !halt && counts.failed === 0 && !clusters.some(wasCutShort);
  return {
    look: isGood
      ? { label: "Included", tone: "good", icon: "check" }
      : { label: "Superseded", tone: "idle", icon: "arrow" },
    detail: ["The stage's target is ", revisionLink(target), ", which descends from it."],
  };
}

/**
 * It has not entered the stage. What the stage says that it waits for may be about another release.
 * @param {Release} release
 * @param {Stage} stage
 * @param {Status} status
 * @returns {Standing}
 */
function outside({ id, halt, seen_at: seenAt }, stage, status) {
  const { admitting, awaiting_approval: awaited } = stage;
  if (halt) return { look: HALTED, detail: ["The halt keeps it out of this stage."] };
  if (awaited === id) {
    return { look: { label: "Needs approval", tone: "warn", icon: "alert" }, detail: prose(admitting?.detail ?? "") };
  }
  if (!seenAt && stage.head !== id) return { look: { label: "On another release", tone: "idle", icon: "dash" } };
  if (awaited) return { look: NOT_YET, detail: ["The stage waits for ", revisionLink(awaited), " to be approved."] };
  if (stage.head !== id || !admitting) return { look: { label: "Not here", tone: "idle", icon: "dash" } };
  if (admitting.reason === "halt") {
    return { look: { label: "Held by a halt", tone: "warn", icon: "pause" }, detail: prose(admitting.detail) };
  }
  // A stage repeats the words of the one that it waits for, with their command.
  const quoted = status.stages.find(({ awaiting_approval: other, admitting: wait }) =>
    other && other !== id && wait && admitting.detail.includes(wait.detail));
  return { look: NOT_YET, detail: quoted ? [`Stage ${quoted.stage} comes first.`] : prose(admitting.detail) };
}
