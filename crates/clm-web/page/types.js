// The answers of the API, as far as the page reads them. openapi.json describes them in full.

/** @typedef {"up_to_date" | "updating" | "waiting" | "failed"} State */
/** @typedef {"old" | "draining" | "booting" | "new"} NodeState */
/** @typedef {"succeeded" | "failed" | "preempted" | "stopped" | "paused" | "deferred"} Outcome */
/** @typedef {"missing" | "changed" | "managed_elsewhere" | "left_behind"} DriftState */
/** @typedef {{reason: string, detail: string, until: string | null}} Wait */

/**
 * One stage on one track. The ids are those of releases.
 * @typedef {object} Lane
 * @property {string} stage
 * @property {string} track
 * @property {number} clusters
 * @property {string | null} head
 * @property {string | null} target
 * @property {string | null} proven
 * @property {string | null} awaiting_approval
 * @property {boolean} pinned
 * @property {Wait | null} proving
 * @property {Wait | null} admitting
 * @property {{seconds: number, since: string | null}} soak
 * @property {{count: number, state: "none" | "pending" | "passing" | "failing", detail: string | null}} gates
 */

/** @typedef {{id: string, name?: string}} Revision */

/**
 * @typedef {object} Order
 * @property {"approve" | "halt" | "resume" | "fix" | "rollback" | "override"} order
 * @property {Revision} [fixed_by]
 * @property {boolean} [is_revert]
 * @property {Revision} revision
 * @property {Revision} [to]
 * @property {string} [until]
 * @property {boolean} [unproven]
 * @property {string} [stage]
 * @property {string[]} tracks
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
 * @property {number} busy_workers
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
 * @property {string} release
 * @property {string | null} desired_release
 * @property {string | null} phase
 * @property {string | null} reason
 * @property {string | null} detail
 * @property {string | null} until
 * @property {string | null} outdated_since
 * @property {number} old_nodes
 * @property {number} new_nodes
 * @property {number} blocked_pods
 * @property {number} drifted_objects
 */

/**
 * @typedef {object} Drift
 * @property {string | null} checked_at
 * @property {{object: string, state: DriftState, detail: string}[]} objects
 * @property {Partial<Record<DriftState, number>>} counts
 * @property {string[]} repaired
 * @property {string | null} held
 * @property {string | null} error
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
 * @property {"held" | "left" | "wanted"} place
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
 * @property {string} release
 * @property {string | null} error
 * @property {number} attempts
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
 * @property {string} release
 * @property {string | null} desired_release
 * @property {string | null} outdated_since
 * @property {Wait | null} waiting
 * @property {{current_version?: string, problems: {title: string, detail?: string}[]}} status
 * @property {Progress | null} update
 * @property {Progress | null} last_update
 * @property {Ending[]} history
 * @property {Drift} drift
 */

/** @typedef {{total: number, having: number, failed: number}} Counts */

/**
 * @typedef {object} ReleaseSummary
 * @property {string} id
 * @property {string} commit
 * @property {string[]} tracks
 * @property {string | null} seen_at
 * @property {string} author
 * @property {string} subject
 * @property {boolean} is_edit
 * @property {Order | null} halt
 * @property {Counts} clusters
 */

/**
 * @typedef {object} ReleaseCluster
 * @property {string} id
 * @property {string} alias
 * @property {string} stage
 * @property {string} track
 * @property {"runs" | "includes" | "lacks"} has
 * @property {boolean} is_updating
 * @property {Outcome | null} outcome
 * @property {string | null} at
 * @property {string | null} error
 * @property {string | null} detail
 * @property {string | null} got_at
 */

/**
 * @typedef {Omit<ReleaseSummary, "clusters"> & {
 *   counts: Counts,
 *   commits: {id: string, author: string, subject: string}[],
 *   edits: string[],
 *   orders: Order[],
 *   stages: {stage: string, track: string, target: "is" | "includes" | "lacks"}[],
 *   clusters: ReleaseCluster[],
 * }} Release
 */

export {};
