// The stages of each track, side by side.

import { orderButtons } from "./controls.js";
import { h } from "./dom.js";
import { between, count, duration, number } from "./format.js";
import { holdNotes } from "./holds.js";
import { progressOf, rollbackOf, stageLook } from "./lanes.js";
import { releaseOf } from "./orders.js";
import { link, NO_FILTERS } from "./route.js";
import { needsPerson } from "./vocabulary.js";
import { badge, bar, fact, icon, prose, revision, revisionLink } from "./widgets.js";

/** @import {Stage} from "./lanes.js" */
/** @import {ReleaseSummary, Status} from "./types.js" */
/** @import {Look} from "./vocabulary.js" */

/** Tracks beyond this many stages are folded away, or they would push the clusters off the screen. */
const OPEN_STAGES = 4;

/** @type {Record<Stage["gates"]["state"], Look>} */
const GATES = {
  none: { label: "none", tone: "idle", icon: "dash" },
  pending: { label: "pending", tone: "idle", icon: "clock" },
  passing: { label: "passing", tone: "good", icon: "check" },
  failing: { label: "failing", tone: "bad", icon: "cross" },
};

/**
 * @param {{track: string, stages: Stage[]}[]} tracks
 * @param {Status} status
 * @param {ReleaseSummary[]} releases
 */
export function pipeline(tracks, status, releases) {
  const views = tracks.map(({ track, stages }) => {
    const head = stages.find((stage) => stage.head)?.head;
    return h("div", { key: track, class: "track", "--stages": stages.length },
      h("div", { class: "track-head" },
        h("h2", {}, icon("branch"), track || "Channel"),
        head && h("span", {}, "is at ", revisionLink(head))),
      h("ol", { class: "stages" }, stages.map((stage) =>
        card(stage, tracks.length > 1 ? stage.track : "", status, releases))));
  });
  let room = OPEN_STAGES;
  const open = Math.max(tracks.filter(({ stages }) => (room -= stages.length) >= 0).length, 1);
  const rest = tracks.slice(open);
  const troubled = rest.filter(({ stages }) => stages.some((stage) => ["bad", "warn"].includes(stageLook(stage).tone)));
  return [
    tracks.length > 0 && h("div", { class: "tracks" }, views.slice(0, open)),
    rest.length > 0 && h("details", {},
      h("summary", {}, count(rest.length, "more channel"), " ",
        troubled.length > 0 &&
          badge({ label: `${troubled.length} in need of attention`, tone: "warn", icon: "alert" })),
      h("div", { class: "tracks" }, views.slice(open))),
  ];
}

/**
 * @param {Stage} stage
 * @param {string} track What its link filters by.
 * @param {Status} status
 * @param {ReleaseSummary[]} releases
 */
function card(stage, track, { orders, now }, releases) {
  const rollback = rollbackOf(stage, orders);
  const subject = releases.find(({ id }) => id === stage.target)?.subject;
  const isHalted = releases.some(({ id, halt }) => id === stage.target && halt);
  const look = stageLook(stage);
  const { done, updating, failed, waiting } = progressOf(stage);
  const others = Object.entries({ updating, failed, waiting }).filter(([, size]) => size);
  return h("li", { key: stage.stage, class: `stage card is-${look.tone}` },
    h("div", { class: "stage-head" },
      h("h3", {}, h("a", { href: link({ ...NO_FILTERS, stage: stage.stage, track }) }, stage.stage)),
      badge(look)),
    h("div", { class: "stage-target" },
      h("span", {},
        stage.pinned && h("small", {}, "back to "),
        stage.target ? revisionLink(stage.target) : h("span", { class: "faint" }, "No target yet")),
      rollback && h("small", {}, "from ", revisionLink(releaseOf(rollback.revision))),
      !stage.pinned && stage.proven && stage.proven !== stage.target &&
        h("small", {}, "last proved ", revision(stage.proven))),
    subject && h("p", { class: "stage-subject", title: subject }, subject),
    bar([["good", done], ["busy", updating], ["bad", failed], ["rest", waiting]]),
    h("p", { class: "stage-count" },
      h("b", {}, `${number(done)} of ${number(stage.members.length)}`), " done",
      others.map(([state, size]) => ` · ${number(size)}\u00a0${state}`).join("")),
    h("dl", {}, fact("Soak", soak(stage, now)), fact("Gates", gates(stage))),
    holdNotes(stage, now),
    notes(stage, releases),
    orderButtons([
      ["approve", stage.awaiting_approval, stage.stage],
      ["halt", !stage.pinned && !isHalted && stage.target],
      ["rollback", !stage.pinned && stage.target, stage.stage],
      ["resume", rollback ? releaseOf(rollback.revision) : isHalted && stage.target],
    ]));
}

/**
 * @param {Stage} stage
 * @param {string} now
 */
function soak({ soak: { seconds, since }, target, proven }, now) {
  const whole = duration(seconds);
  if (!seconds) return h("span", { class: "faint" }, "none");
  if (target && target === proven) return badge({ label: `${whole} done`, tone: "good", icon: "check" }, "mark");
  if (!since) return badge({ label: `${whole} to come`, tone: "idle", icon: "clock" }, "mark");
  const spent = Math.min(Math.max(between(since, now), 0), seconds);
  return [
    h("span", { class: "soaking" }, `${duration(spent)} of ${whole}`),
    bar([["busy", spent], ["rest", seconds - spent]]),
  ];
}

/** @param {Stage} stage */
function gates({ gates: { count: size, state } }) {
  if (state === "none") return h("span", { class: "faint" }, "none");
  const label = state === "failing" ? "failing" : `${size} ${GATES[state].label}`;
  return badge({ ...GATES[state], label }, "mark");
}

/**
 * What holds it, where the rest of the card does not say.
 * @param {Stage} stage
 * @param {ReleaseSummary[]} releases
 */
function notes(stage, releases) {
  const { proving, admitting, gates: { state, detail } } = stage;
  const { updating, waiting } = progressOf(stage);
  const reason = proving?.reason;
  const isPlain = stage.pinned || reason === "soak" || reason === "gate" ||
    (reason === "stage" && updating + waiting > 0);
  const trouble = state === "failing" ? detail : !isPlain && proving?.detail;
  return [
    trouble && h("p", { key: "proving", class: "stage-note" }, prose(trouble)),
    admitting && admitting.detail !== trouble &&
      h("p", { key: "admitting", class: `stage-note ${needsPerson(admitting.reason) ? "is-urgent" : ""}` },
        newcomer(stage, releases),
        prose(admitting.detail)),
  ];
}

/**
 * Names the release that the stage's wait is about.
 * @param {Stage} stage
 * @param {ReleaseSummary[]} releases
 */
function newcomer({ head, target, pinned, members, awaiting_approval: awaited }, releases) {
  if (awaited) return h("b", {}, revisionLink(awaited), " needs approval");
  if (!head || head === target || pinned || members.some((row) => row.release === head)) return null;
  const isHalted = releases.some(({ id, halt }) => id === head && halt);
  return h("b", {}, revisionLink(head), isHalted ? " is halted" : " is not here yet");
}
