// Keeps the table's rows where they are while someone points at them, so that a click hits the cluster that was meant.

import { byId } from "./dom.js";

/** A pointer that was left lying must not keep a new failure from the top of the list. */
const RESTING_MS = 30_000;
/** A finger is off the screen between a scroll and a tap. */
const AFTER_TOUCH_MS = 3000;

const [main, fleet, table] = ["main", "fleet", "table"].map(byId);

let isPointing = false;
let timer = 0;
/** The room that is left above the table for what has gone from there, in pixels. */
let gap = 0;

export function isPointedAt() {
  return isPointing;
}

/**
 * Makes up for whatever `draw` adds or removes above the table.
 * @param {() => void} draw
 */
export function keepingTableInPlace(draw) {
  if (!isPointing) {
    draw();
    return;
  }
  const before = table.getBoundingClientRect().top;
  draw();
  if (table.offsetParent === null) {
    letGo();
    return;
  }
  const shift = table.getBoundingClientRect().top - before;
  const closed = Math.min(shift, gap);
  gap -= closed;
  fleet.style.marginTop = `${gap}px`;
  if (shift > closed) main.scrollTop += shift - closed;
}

export function letGo() {
  clearTimeout(timer);
  isPointing = false;
  gap = 0;
  fleet.style.marginTop = "";
  fleet.style.flex = "";
}

/** @param {() => void} redraw */
export function listen(redraw) {
  const letGoAfter = (/** @type {number} */ delay) => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      letGo();
      redraw();
    }, delay);
  };
  const hold = () => {
    // If the table shrank to make room, there would be nothing to scroll.
    if (!isPointing) fleet.style.flex = `0 0 ${fleet.getBoundingClientRect().height}px`;
    isPointing = true;
    letGoAfter(RESTING_MS);
  };
  table.addEventListener("pointermove", hold);
  table.addEventListener("pointerdown", hold);
  table.addEventListener("pointerleave", (event) => letGoAfter(event.pointerType === "touch" ? AFTER_TOUCH_MS : 0));
  addEventListener("resize", letGo);
}
