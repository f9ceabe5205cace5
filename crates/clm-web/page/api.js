// Reads the controller's API, about once a second.

import { authorization } from "./token.js";

/** @import {Cluster, Row, Status} from "./types.js" */

/**
 * @typedef {object} Reading
 * @property {Status} status
 * @property {Row[]} rows
 * @property {string} asked The id or alias of the cluster that was asked for, if any.
 * @property {Cluster | null} cluster
 */

const PAUSE_MS = 1000;
/** After this long the page says that the controller is silent, but goes on waiting until the timeout. */
const LATE_MS = 2500;
const TIMEOUT_MS = 15_000;

/** A request that failed, in words for the reader. A browser's own words differ, and explain nothing. */
export class Fault extends Error {
  /**
   * @param {string} headline
   * @param {string} message
   * @param {number} [status] Of the answer, if there was one.
   */
  constructor(headline, message, status) {
    super(message);
    this.headline = headline;
    this.status = status;
  }
}

function silence() {
  return new Fault("The controller does not answer.", "It may be stuck or overloaded, or the network may be slow.");
}

/**
 * @param {string} path
 * @param {string} [token] In place of the one that is signed in with.
 */
export function get(path, token) {
  return call(path, { headers: authorization(token) });
}

/**
 * @param {string} path
 * @param {object} body
 */
export function post(path, body) {
  return call(path, { method: "POST", headers: authorization(), body: JSON.stringify(body) });
}

/**
 * @param {string} path
 * @param {RequestInit} request
 */
async function call(path, request) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  let response, text;
  try {
    response = await fetch(`api/v1/${path}`, { ...request, cache: "no-store", signal });
    text = await response.text();
  } catch {
    if (signal.aborted) throw silence();
    throw new Fault("The controller cannot be reached.", "It may be restarting, or the network may be down.");
  }
  const body = parse(text);
  if (response.ok && body) return body;
  if (response.ok) {
    throw new Fault("The answer is not the controller's.", "If a proxy wants you to sign in, reload the page.");
  }
  const why = typeof body?.error === "string" ? `: ${body.error}` : "";
  const headline = response.status === 401 ? "Sign in with a token." : "The controller cannot be read.";
  throw new Fault(headline, `The answer is HTTP ${response.status}${why}.`, response.status);
}

/** @param {string} text */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** @param {Fault} fault */
export function unlessMissing(fault) {
  if (fault.status === 404) return null;
  throw fault;
}

/**
 * @param {string} asked
 * @param {() => void} onLate
 * @returns {Promise<Reading>}
 */
async function read(asked, onLate) {
  // The status is small, so it shows that the controller lives. A large fleet's rows may just take long to arrive.
  const statusTimer = setTimeout(onLate, LATE_MS);
  const wholeTimer = setTimeout(onLate, 3 * LATE_MS);
  const [status, fleet, cluster] = await Promise.all([
    get("status").finally(() => clearTimeout(statusTimer)),
    get("fleet"),
    asked ? get(`clusters/${encodeURIComponent(asked)}`).catch(unlessMissing) : null,
  ]).finally(() => [statusTimer, wholeTimer].forEach(clearTimeout));
  return { status, rows: fleet.clusters, asked, cluster };
}

/**
 * Polls while the page is visible. Polls never overlap, so a slow controller is asked less often.
 * @param {() => string} wanted Gives the cluster to read in full.
 * @param {(result: Reading | Fault) => void} deliver
 * @returns {() => void} Cuts the pause short.
 */
export function poll(wanted, deliver) {
  let isBusy = false;
  let timer = 0;
  const turn = async () => {
    if (isBusy) return;
    clearTimeout(timer);
    isBusy = true;
    const asked = wanted();
    const result = await read(asked, () => deliver(silence())).catch((/** @type {Fault} */ fault) => fault);
    isBusy = false;
    if (!document.hidden) timer = setTimeout(turn, asked === wanted() ? PAUSE_MS : 0);
    deliver(result);
  };
  document.addEventListener("visibilitychange", turn);
  turn();
  return turn;
}
