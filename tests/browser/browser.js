// Opens the page in Chromium, and notes whatever it must not do.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";

import { chromium } from "playwright-core";

import { PATIENCE_MS, until } from "./clm.js";

const FOLDER = fileURLToPath(new URL("../../crates/clm-web/page/", import.meta.url));

export const PHONE = { viewport: { width: 390, height: 844 } };

export function launch() {
  const onPath = process.env.PATH.split(delimiter)
    .flatMap((directory) => ["chromium", "chromium-browser"].map((name) => join(directory, name)));
  const executablePath = process.env.CLM_CHROMIUM || onPath.find(existsSync);
  if (!executablePath) throw new Error("chromium is not on PATH; install it, or set CLM_CHROMIUM");
  const args = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
  ];
  return chromium.launch({ executablePath, args });
}

/** For work on the page: its files come from the checkout, under the binary's content security policy. */
async function serveFromFolder(page, base) {
  const policy = (await fetch(base)).headers.get("content-security-policy");
  await page.route(({ href, hash }) => href === base + hash || href.startsWith(`${base}page/`), (route) => {
    const name = /\/page\/(.+)/.exec(route.request().url())?.[1] ?? "index.html";
    return route.fulfill({ path: join(FOLDER, name), headers: { "content-security-policy": policy } });
  });
}

/** `faults` gathers exceptions, errors on the console, and requests to anywhere but below `base`. */
export async function open(browser, base, hash = "", options = {}) {
  const page = await browser.newPage({ viewport: { width: 1440, height: 900 }, ...options });
  const faults = [];
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("pageerror", (error) => faults.push(`exception: ${error.stack}`));
  page.on("console", (message) =>
    message.type() === "error" && faults.push(`console: ${message.text()} at ${message.location().url}`));
  page.on("request", (request) => request.url().startsWith(base) || faults.push(`request: ${request.url()}`));
  if (process.env.CLM_PAGE_FROM_FOLDER) await serveFromFolder(page, base);
  await page.goto(base + hash);
  return { page, faults };
}

export function rows(page) {
  return page.locator("#rows").getByRole("row");
}

/** Ends once the page has drawn an answer that it asked for after the call. Polls never overlap. */
export async function redrawn(page) {
  await page.waitForRequest(/api\/v1\/fleet$/);
  await page.waitForRequest(/api\/v1\/fleet$/);
}

/** Waits until the element's visible text matches. */
export async function assertText(locator, pattern) {
  let text = "";
  const matches = async () => pattern.test((text = (await locator.allInnerTexts()).join("\n")));
  await until(pattern, matches).catch(() => assert.match(text, pattern));
}

/** Whether any of the element's text is clipped, or off the screen. */
export function isCutOff(locator) {
  return locator.evaluate((element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const text = range.getBoundingClientRect();
    const frames = [new DOMRect(0, 0, innerWidth, innerHeight)];
    for (let outer = element; outer; outer = outer.parentElement) {
      if (getComputedStyle(outer).overflow !== "visible") frames.push(outer.getBoundingClientRect());
    }
    return text.width === 0 || frames.some(({ left, right, top, bottom }) =>
      text.left < left - 1 || text.right > right + 1 || text.top < top - 1 || text.bottom > bottom + 1);
  });
}
