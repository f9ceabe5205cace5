// What a stage on a track is doing, worked out from its report and its clusters.

/** @import {Lane, Order, Row} from "./types.js" */
/** @import {Look} from "./vocabulary.js" */

/**
 * @typedef {Lane & {members: Row[]}} Stage
 */

/** The stage's own report explains these, or they are just the queue. */
const PLAIN_WAITS = new Set(["stage", "approval", "candidate", "concurrency", "worker"]);

/** @type {Look} */
const WAITING = { label: "Waiting", tone: "idle", icon: "clock" };

/** @type {Map<string, Look>} */
const HOLDS = new Map([
  ["freeze", { label: "Frozen", tone: "idle", icon: "pause" }],
  ["window", { label: "Window closed", tone: "idle", icon: "clock" }],
  ["blocked", { label: "Blocked", tone: "idle", icon: "pause" }],
]);

/**
 * @param {Lane[]} lanes
 * @param {Row[]} rows
 * @returns {{track: string, stages: Stage[]}[]} The track with the most clusters comes first.
 */
export function tracksOf(lanes, rows) {
  const stages = lanes.map((lane) => ({ ...lane, members: /** @type {Row[]} */ ([]) }));
  const places = new Map(stages.map((stage) => [`${stage.track}\n${stage.stage}`, stage]));
  for (const row of rows) places.get(`${row.track}\n${row.stage}`)?.members.push(row);

  // A stage that matches no cluster is reported once, with no track, and stands in the way on all of them.
  const isVacant = (/** @type {Lane} */ lane) => lane.track === "" && lane.clusters === 0;
  const named = stages.every(isVacant) ? stages : stages.filter((stage) => !isVacant(stage));
  const size = (/** @type {Stage[]} */ its) => its.reduce((sum, stage) => sum + stage.clusters, 0);
  return [...new Set(named.map((stage) => stage.track))]
    .map((track) => ({ track, stages: stages.filter((stage) => stage.track === track || isVacant(stage)) }))
    .sort((a, b) => size(b.stages) - size(a.stages));
}

/**
 * How its clusters stand towards its target.
 * @param {Stage} stage
 */
export function progressOf({ members, target }) {
  const progress = { done: 0, updating: 0, failed: 0, waiting: 0 };
  for (const { state, release } of members) {
    if (state === "updating" || state === "failed") progress[state] += 1;
    else progress[release === target ? "done" : "waiting"] += 1;
  }
  return progress;
}

/**
 * The clusters that something keeps from the stage's target, by reason.
 * @param {Stage} stage
 */
export function holdsOf({ members, target, proving, admitting }) {
  /** @type {Map<string, Row[]>} */
  const holds = new Map();
  const add = (/** @type {string} */ reason, /** @type {Row} */ row) =>
    holds.set(reason, holds.get(reason) ?? []).get(reason)?.push(row);
  for (const row of members) {
    if (row.blocked_pods > 0) add("drain", row);
    if (row.state !== "waiting" || row.release === target || !row.reason || PLAIN_WAITS.has(row.reason)) continue;
    if (row.detail !== proving?.detail && row.detail !== admitting?.detail) add(row.reason, row);
  }
  return holds;
}

/** @param {Stage} stage */
function holdLook(stage) {
  const holds = holdsOf(stage);
  return [...HOLDS].find(([reason]) => holds.has(reason))?.[1];
}

/**
 * The order that pins the stage, if one does.
 * @param {Lane} stage
 * @param {Order[]} orders Oldest first.
 */
export function rollbackOf({ stage, track, pinned }, orders) {
  if (!pinned) return undefined;
  return orders.findLast((it) => it.order === "rollback" && it.stage === stage && it.tracks.includes(track));
}

/**
 * Where the stage is with its target.
 * @param {Stage} stage
 * @returns {Look}
 */
export function targetLook(stage) {
  const { failed, updating, waiting } = progressOf(stage);
  const reason = stage.proving?.reason;
  if (stage.pinned) {
    const isDone = stage.members.every((row) => row.release === stage.target);
    return { label: isDone ? "Rolled back" : "Rolling back", tone: "bad", icon: "turn" };
  }
  if (reason === "halt") return { label: "Halted", tone: "bad", icon: "pause" };
  if (stage.gates.state === "failing") return { label: "Gate failing", tone: "bad", icon: "cross" };
  if (updating) return { label: "Rolling out", tone: "busy", icon: "turn" };
  if (reason === "soak") return { label: "Soaking", tone: "busy", icon: "clock" };
  if (reason === "gate") return { label: "Checking", tone: "busy", icon: "turn" };
  if (failed) return { label: "Failing", tone: "bad", icon: "cross" };
  if (!stage.clusters) return { label: "No clusters", tone: "idle", icon: "dash" };
  if (stage.proving || waiting || !stage.target) return holdLook(stage) ?? WAITING;
  return { label: "Done", tone: "good", icon: "check" };
}

/**
 * The same, unless the stage is at rest and something newer has yet to enter it.
 * @param {Stage} stage
 * @returns {Look}
 */
export function stageLook(stage) {
  const look = targetLook(stage);
  if (!stage.admitting || look.tone === "bad" || look.tone === "busy") return look;
  if (stage.admitting.reason === "approval") return { label: "Needs approval", tone: "warn", icon: "alert" };
  return holdLook(stage) ?? WAITING;
}
