// The fleet table. Only the rows in sight are in the document, so its size does not depend on the fleet's.

import { byId, h, render } from "./dom.js";
import { listing } from "./route.js";
import { cells, headings } from "./row.js";

/** @import {ListedRow} from "./query.js" */
/** @import {Route} from "./route.js" */

/** Rows that are drawn beyond each edge. */
const MARGIN = 8;
/** Measuring rows can bring others into sight, which need measuring too. */
const MOST_PASSES = 4;

const [table, columns, body] = ["table", "columns", "rows"].map(byId);

let shown = { rows: /** @type {ListedRow[]} */ ([]), now: "", open: "", filters: "" };
/** The cluster that had the focus last. The table is one tab stop, and the arrow keys move within it. */
let cursor = "";
/**
 * Text wraps, so rows differ. One that has not been drawn is taken to be as high as `--row`.
 * @type {Map<string, number>}
 */
const heights = new Map();

/** Where each row begins, and then where the last one ends. */
function offsets() {
  const usual = parseFloat(getComputedStyle(table).getPropertyValue("--row"));
  let sum = 0;
  return [0, ...shown.rows.map(({ id }) => (sum += heights.get(id) ?? usual))];
}

/**
 * @param {number[]} tops
 * @param {number} offset
 */
function rowAt(tops, offset) {
  return Math.max(Math.min(tops.findLastIndex((top) => top <= offset), tops.length - 2), 0);
}

/** @param {number[]} tops */
function place(tops) {
  const { rows, now, open } = shown;
  const top = rowAt(tops, table.scrollTop);
  const end = Math.min(rowAt(tops, table.scrollTop + table.clientHeight) + MARGIN, rows.length);
  const start = Math.max(top - MARGIN, 0);
  const held = rows.findIndex((row) => row.id === cursor);
  const tabStop = held < 0 ? top : held;
  // The cursor's row stays when it is out of sight, or the focus would go with it.
  const places = new Set(Array.from({ length: end - start }, (_, at) => start + at));
  if (held >= 0) places.add(held);
  render(body, [...places].sort((a, b) => a - b).map((at) => {
    const { id, isLeaving } = rows[at];
    const aria = { role: "row", "aria-rowindex": at + 2, "aria-current": id === open };
    return h("div", { key: id, class: isLeaving ? "row is-leaving" : "row", "data-id": id, "--top": tops[at], ...aria },
      cells(rows[at], now, at === tabStop));
  }));
}

/** Whether any row's height is news. */
function measure() {
  let hasChanged = false;
  for (const row of body.children) {
    const id = row.getAttribute("data-id") ?? "";
    const height = /** @type {HTMLElement} */ (row).offsetHeight;
    if (height === 0 || height === heights.get(id)) continue;
    heights.set(id, height);
    hasChanged = true;
  }
  return hasChanged;
}

function draw() {
  let tops = offsets();
  body.style.setProperty("--height", String(tops.at(-1)));
  place(tops);
  for (let pass = 0; pass < MOST_PASSES && measure(); pass += 1) {
    const { scrollTop, clientHeight } = table;
    const isAtEnd = scrollTop > 0 && scrollTop + clientHeight >= columns.offsetHeight + body.offsetHeight - 1;
    const first = rowAt(tops, scrollTop);
    const before = tops[first];
    tops = offsets();
    body.style.setProperty("--height", String(tops.at(-1)));
    // What is in sight stays where it is.
    if (isAtEnd) table.scrollTop = columns.offsetHeight + body.offsetHeight - clientHeight;
    else if (tops[first] !== before) table.scrollTop = scrollTop + tops[first] - before;
    place(tops);
  }
}

/**
 * The rows as they were last drawn, with their present content. New ones come last.
 * @param {ListedRow[]} rows
 * @param {ListedRow[]} all
 */
export function inLastOrder(rows, all) {
  const listed = new Map(rows.map((row) => [row.id, row]));
  const known = new Map(all.map((row) => [row.id, row]));
  const drawn = new Set(shown.rows.map(({ id }) => id));
  return [
    ...shown.rows.map((row) => listed.get(row.id) ?? { ...(known.get(row.id) ?? row), isLeaving: true }),
    ...rows.filter(({ id }) => !drawn.has(id)),
  ];
}

/**
 * @param {ListedRow[]} rows
 * @param {Route} route
 * @param {string} open The id of the cluster that is shown in full.
 * @param {string} now
 */
export function drawTable(rows, route, open, now) {
  const filters = listing(route);
  if (filters !== shown.filters) table.scrollTop = 0;
  const losesFocus = body.contains(document.activeElement) && !rows.some(({ id }) => id === cursor);
  const wasAt = shown.rows.findIndex(({ id }) => id === cursor);
  shown = { rows, now, open, filters };
  table.setAttribute("aria-rowcount", String(rows.length + 1));
  render(columns, headings(route.sort));
  if (losesFocus) {
    table.focus({ preventScroll: true });
    focusAt(Math.min(wasAt, rows.length - 1));
  }
  draw();
}

/**
 * Gives the row, if there is one.
 * @param {number} at
 */
function focusAt(at) {
  cursor = shown.rows[at]?.id ?? "";
  draw();
  const row = body.querySelector(`[aria-rowindex="${at + 2}"]`);
  row?.querySelector("a")?.focus({ preventScroll: true });
  return row;
}

/** @param {string} [id] The first row, if there is no such cluster. */
export function focusRow(id) {
  const row = focusAt(Math.max(shown.rows.findIndex((it) => it.id === id), 0));
  row?.scrollIntoView({ block: "nearest" });
  if (!row && id) table.focus();
}

/** @param {Event} event */
function rowOf({ target }) {
  return target instanceof Element ? target.closest("[data-id]") : null;
}

/** @param {KeyboardEvent} event */
function move(event) {
  const last = shown.rows.length - 1;
  if (last < 0 || (event.target !== table && !rowOf(event))) return;
  const at = shown.rows.findIndex((row) => row.id === cursor);
  const tops = offsets();
  const page = Math.max(rowAt(tops, table.scrollTop + table.clientHeight) - rowAt(tops, table.scrollTop) - 1, 1);
  const goals = { ArrowUp: at - 1, ArrowDown: at + 1, PageUp: at - page, PageDown: at + page, Home: 0, End: last };
  const to = new Map(Object.entries(goals)).get(event.key);
  if (to === undefined) return;
  event.preventDefault();
  focusRow(shown.rows[Math.min(Math.max(to, 0), last)].id);
}

export function listen() {
  table.addEventListener("scroll", draw, { passive: true });
  new ResizeObserver(draw).observe(table);
  table.addEventListener("keydown", move);
  body.addEventListener("focusin", (event) => {
    cursor = rowOf(event)?.getAttribute("data-id") ?? cursor;
    draw();
  });
  // The whole row leads to its cluster, unless the click ends a selection.
  body.addEventListener("click", (event) => {
    const isOnLink = event.target instanceof HTMLAnchorElement;
    if (!isOnLink && !getSelection()?.toString()) rowOf(event)?.querySelector("a")?.click();
  });
}
