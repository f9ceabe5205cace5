// The answers of the API, as far as the page reads them. openapi.json describes them in full.

/** @typedef {"up_to_date" | "updating" | "waiting" | "failed"} State */
/** @typedef {"old" | "draining" | "booting" | "new"} NodeState */
/** @typedef {"succeeded" | "failed" | "preempted" | "stopped" | "paused" | "deferred"} Outcome */
/** @typedef {{reason: string, detail: string, until: string | null}} Wait */

/**
 * One stage on one track.
 * @typedef {object} Lane
 * @property {string} stage
 * @property {string} track
 * @property {number} clusters
 * @property {string | null} head
 * @property {string | null} target
 * @property {string | null} proven
 * @property {boolean} pinned
 * @property {Wait | null} proving
 * @property {Wait | null} admitting
 * @property {{seconds: number, since: string | null}} soak
 * @property {{count: number, state: "none" | "pending" | "passing" | "failing", detail: string | null}} gates
 */

/**
 * @typedef {object} Order
 * @property {"approve" | "halt" | "resume" | "fix" | "rollback" | "override"} order
 * @property {{id: string}} [fixed_by]
 * @property {{id: string}} revision
 * @property {{id: string}} [to]
 * @property {string} [until]
 * @property {boolean} [unproven]
 * @property {string} [stage]
 * @property {string} by
 * @property {string} reason
 * @property {string} at
 */

/**
 * @typedef {object} Status
 * @property {string} now
 * @property {string} version
 * @property {boolean} ready
 * @property {boolean} standby
 * @property {number} workers
 * @property {Lane[]} stages
 * @property {Order[]} orders
 * @property {Record<string, string>} last_polls
 * @property {Record<string, string>} problems
 */

/**
 * @typedef {object} Row
 * @property {string} id
 * @property {string} alias
 * @property {string} stage
 * @property {string} track
 * @property {State} state
 * @property {string} action
 * @property {string} revision
 * @property {string | null} target
 * @property {string | null} phase
 * @property {string | null} reason
 * @property {string | null} detail
 * @property {string | null} until
 * @property {string | null} outdated_since
 * @property {number} old_nodes
 * @property {number} new_nodes
 * @property {number} blocked_pods
 */

/**
 * @typedef {{pod: string, since: string, waits_until?: string, forced_at?: string} & (
 *   | {cause: "budget", budget: string, healthy: number, required: number, never_allows: boolean}
 *   | {cause: "several_budgets", budgets: string[]}
 *   | {cause: "do_not_disrupt"}
 *   | {cause: "job", until: string}
 *   | {cause: "replacement"}
 *   | {cause: "workload", workload: string, ready: number, required: number}
 *   | {cause: "local_volumes", volumes: string[]}
 *   | {cause: "needs_flag", flag: string}
 *   | {cause: "terminating", finalizers: string[]}
 *   | {cause: "refused", message: string}
 * )} Blocker
 */

/**
 * @typedef {object} Drain
 * @property {string} node
 * @property {"starting" | "evicting" | "detaching" | "drained" | "timed_out" | "forbidden"} stage
 * @property {string} started
 * @property {string} deadline
 * @property {number} pods_left
 * @property {number} pods_gone
 * @property {Blocker[]} blockers
 */

/** @typedef {{name: string, zone: string, state: NodeState}} Machine */

/**
 * @typedef {object} Progress
 * @property {string} phase
 * @property {string} started
 * @property {string} last_step
 * @property {Record<string, Record<NodeState, number>>} pools
 * @property {Record<string, Machine[]>} nodes
 * @property {Drain[]} drains
 * @property {string[]} warnings
 */

/**
 * @typedef {object} Ending
 * @property {string} at
 * @property {Outcome} outcome
 * @property {string} action
 * @property {string} revision
 * @property {number} seconds
 * @property {string | null} detail
 */

/**
 * @typedef {object} Cluster
 * @property {string} id
 * @property {string} alias
 * @property {string} environment
 * @property {string} track
 * @property {string} stage
 * @property {State} state
 * @property {string} action
 * @property {string | null} desired_version
 * @property {string | null} outdated_since
 * @property {Wait | null} waiting
 * @property {{current_version?: string, problems: {title: string, detail?: string}[]}} status
 * @property {Progress | null} update
 * @property {Progress | null} last_update
 * @property {Ending[]} history
 */

export {};
