// The small parts that several views share.

import { h } from "./dom.js";
import { between, commits, count, duration, moment, short } from "./format.js";
import { link, NO_FILTERS } from "./route.js";

/** @import {Child} from "./dom.js" */
/** @import {Look, Tone} from "./vocabulary.js" */

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5";
const ICONS = {
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.01",
  arrow: "M3 8h10M9 4l4 4l-4 4",
  branch: "M4.5 2v8M4.5 10a2 2 0 1 0 0 4a2 2 0 1 0 0-4M12 2.5a2 2 0 1 0 0 4a2 2 0 1 0 0-4M12 6.5c0 3.5-2 5.5-5.5 5.5",
  check: "M3 8.5l3.5 3.5l6.5-7.5",
  clock: `${RING}M8 4.5v3.75l2.25 1.5`,
  cross: "M4 4l8 8M12 4l-8 8",
  dash: "M4 8h8",
  down: "M8 3v10M4 9l4 4l4-4",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  turn: "M13.5 8a5.5 5.5 0 1 1-1.75-4M12.5 1.5v3h-3",
  up: "M8 13v-10M4 7l4-4l4 4",
};

/** @typedef {keyof typeof ICONS} Icon */

/** @param {Icon} name */
export function icon(name) {
  return h("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));
}

/**
 * @param {Look} look
 * @param {"badge" | "mark"} shape With a background, or without.
 */
export function badge(look, shape = "badge") {
  return h("span", { class: `${shape} ${look.tone}` }, icon(look.icon), h("span", {}, look.label));
}

/** @param {string | null} id */
export function revision(id) {
  return id ? h("code", { title: id }, short(id)) : h("span", { class: "faint" }, "none");
}

/**
 * A revision that leads to where it is.
 * @param {string} id
 */
export function revisionLink(id) {
  const q = commits(id).length > 1 ? id : commits(id)[0].slice(0, 12);
  return h("a", { class: "revision", href: link({ ...NO_FILTERS, q, cluster: "" }) }, revision(id));
}

/**
 * @param {string} from
 * @param {string | null} to
 */
export function journey(from, to) {
  if (!to || to === from) return [revision(from)];
  return [revision(from), icon("arrow"), h("span", { class: "unseen" }, " to "), revision(to)];
}

/**
 * The time from `since` to `now`.
 * @param {string} since
 * @param {string} now
 */
export function age(since, now) {
  return h("time", { datetime: since, title: moment(since) }, duration(between(since, now)));
}

/**
 * `in 5m`, or `5m ago`.
 * @param {string} time
 * @param {string} now
 */
export function relative(time, now) {
  const ahead = between(now, time);
  const text = ahead >= 1 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
  return h("time", { datetime: time, title: moment(time) }, text);
}

/**
 * A bar in parts. The text beside it must say the same.
 * @param {[Tone | "rest", number][]} parts
 */
export function bar(parts) {
  const shown = parts.filter(([, size]) => size > 0);
  return h("span", { class: "bar", "aria-hidden": "true" },
    shown.map(([tone, size]) => h("span", { key: tone, class: tone, "--size": size })));
}

/**
 * The engine puts commands in backticks.
 * @param {string} text
 */
export function prose(text) {
  return text.split(/`(clm [^`]+)`/).map((part, at) => (at % 2 ? h("code", { class: "command" }, part) : part));
}

/**
 * @param {Look} look
 * @param {...(Child | Child[])} body
 */
export function notice(look, ...body) {
  return h("div", { key: `notice ${look.label}`, class: `notice ${look.tone}` },
    icon(look.icon),
    h("div", {}, h("strong", {}, look.label), " ", ...body));
}

/**
 * A list whose later items are folded away.
 * @param {Child[]} items
 * @param {number} open
 * @param {string} noun For one of the later items.
 */
export function folded(items, open, noun) {
  const rest = items.slice(open);
  return [
    h("ul", {}, items.slice(0, open)),
    rest.length > 0 && h("details", {}, h("summary", {}, count(rest.length, noun)), h("ul", {}, rest)),
  ];
}

/**
 * One entry of a description list.
 * @param {string} term
 * @param {...(Child | Child[])} value
 */
export function fact(term, ...value) {
  return h("div", { key: term }, h("dt", {}, term), h("dd", {}, ...value));
}
