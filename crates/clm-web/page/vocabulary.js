// The words, tones and icons for the API's names.

import { words } from "./format.js";

/** @import {State} from "./types.js" */
/** @import {Icon} from "./widgets.js" */

/** @typedef {"good" | "busy" | "warn" | "bad" | "idle"} Tone */
/** @typedef {{label: string, tone: Tone, icon: Icon}} Look */

/** @type {Record<State, Look>} */
export const STATES = {
  failed: { label: "Failed", tone: "bad", icon: "cross" },
  updating: { label: "Updating", tone: "busy", icon: "turn" },
  waiting: { label: "Waiting", tone: "idle", icon: "clock" },
  up_to_date: { label: "Up to date", tone: "good", icon: "check" },
};

/** @type {Record<string, string>} */
const REASONS = {
  addon: "Waiting for an add-on",
  api_server: "Waiting for the API server",
  approval: "Needs approval",
  backoff: "Pausing after a failure",
  blocked: "Updates are blocked",
  candidate: "An earlier revision goes first",
  concurrency: "Queued in its stage",
  definition: "Waiting for a resource definition",
  delegated: "Waiting for the in-cluster controller",
  deletion: "Waiting for a deletion",
  drain: "Draining nodes",
  dry_run: "Previewed in a dry run",
  freeze: "Frozen",
  gate: "Waiting for gates",
  halt: "Halted",
  health: "Waiting for the cluster's health",
  invalid: "Invalid record or channel",
  load_balancer: "Waiting for a load balancer",
  milestone: "Held at a milestone",
  pool_removal: "A pool's removal is deferred",
  proof: "Checking that new nodes run pods",
  registry: "Waiting for the registry",
  replacement: "Waiting for new nodes",
  retry: "Retrying a call",
  soak: "Soaking",
  stack: "Waiting for CloudFormation",
  stage: "Waiting for an earlier stage",
  state: "Stored state is unavailable",
  unmatched: "No stage matches",
  window: "Outside its window",
  worker: "Queued for a worker",
};

const FOR_A_PERSON = new Set(["approval", "halt", "invalid", "milestone", "state", "unmatched"]);

/** @param {string} reason */
export function reasonLabel(reason) {
  return Object.hasOwn(REASONS, reason) ? REASONS[reason] : words(reason);
}

/**
 * @param {State} state
 * @param {string} reason
 */
export function waitLabel(state, reason) {
  return state === "failed" && reason === "gate" ? "Failing its health check" : reasonLabel(reason);
}

/**
 * Whether a wait is likely to last until someone acts. A block is left out, since someone has chosen it.
 * @param {string | null} reason
 */
export function needsPerson(reason) {
  return FOR_A_PERSON.has(reason ?? "");
}

/**
 * @param {{state: State, action: string}} cluster
 * @param {number} drifted How many of its objects are missing or changed.
 * @returns {Look}
 */
export function stateLook({ state, action }, drifted) {
  if (state === "up_to_date" && drifted > 0) return { label: "Drifted", tone: "warn", icon: "alert" };
  if (state === "updating" && action === "create") return { ...STATES.updating, label: "Creating" };
  if (state === "updating" && action === "decommission") return { ...STATES.updating, label: "Deleting" };
  return STATES[state];
}
