// The page with 5,000 clusters from a registry that is full of markup. All are blocked, so none is contacted.

import assert from "node:assert/strict";
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { after, before, describe, test } from "node:test";

import { launch, open, redrawn, rows } from "./browser.js";
import { startClm, until } from "./clm.js";
import { checkedClient } from "./contract.js";

const SIZE = 5000;
const MOST_ELEMENTS = 1500;
const MARKUP =
  `"'></pre></noscript><img class=planted src=x onerror=alert(1)><script class=planted>alert(1)</script>&amp;`;
const ODD_ID = "aws:1/2?3#4&5%6 <b class=planted>";
const SECRET = "test-secret";

function record(number) {
  return {
    id: number === 7 ? ODD_ID : `id-${number}`,
    alias: `shop-${number} ${MARKUP}`,
    environment: number % 10 ? `production ${MARKUP}` : "test",
    channel: `main ${MARKUP.replaceAll(";", "")}`,
    provider: "kubernetes",
    lifecycle_status: "ready",
    config_items: { cluster_update_block: "true" },
    status: {
      current_version: `${number === 1234 ? "feedbee" : "0a1b2c3"}${"0".repeat(33)}#hash`,
      problems: [{ type: "test", title: MARKUP }],
    },
  };
}

const REGISTRY = JSON.stringify({ clusters: Array.from({ length: SIZE }, (_, at) => record(at + 1)) });
const POLICY = JSON.stringify({
  stages: [{ name: "test", match: { environment: "test" } }, { name: "production", match: {} }],
});

async function prepare(directory) {
  await mkdir(join(directory, "cluster/manifests/app"), { recursive: true });
  const files = {
    "cluster/manifests/app/namespace.yaml": "{apiVersion: v1, kind: Namespace, metadata: {name: app}}",
    "clusters.yaml": REGISTRY,
    "policy.yaml": POLICY,
    secret: SECRET,
  };
  for (const [name, text] of Object.entries(files)) await writeFile(join(directory, name), text);
}

describe("a large and hostile fleet", () => {
  let browser, clm, api, page, faults;

  const post = (path, headers, body) =>
    api.call(`api/v1/${path}`, { method: "POST", headers, body: JSON.stringify(body) });
  const order = (command, body, token = SECRET) =>
    post(`orders/${command}`, { authorization: `Bearer ${token}` }, body);
  const pollNow = () => post("webhook", { "x-gitlab-token": SECRET });
  const hasRows = (size) => page.locator(`#table[aria-rowcount="${size + 1}"]`).waitFor();
  const focused = () => page.evaluate(() => document.activeElement.title);
  const show = (hash) => page.goto(`${clm.url}#${hash}`);

  async function assertSmallAndClean() {
    const elements = await page.locator("*").count();
    assert.ok(elements < MOST_ELEMENTS, `the document has ${elements} elements`);
    assert.equal(await page.locator(".planted").count(), 0);
  }

  before(async () => {
    browser = await launch();
    clm = await startClm([
      "controller", "--registry", "clusters.yaml", "--directory", ".", "--rollout-policy", "policy.yaml",
      "--init-state", "--credentials-dir", ".", "--api-token-file", "secret", "--webhook-secret-file", "secret",
    ], prepare);
    api = await checkedClient(clm.url);
    await until("the first poll", async () => (await api.call("readyz")).status === 200);
    ({ page, faults } = await open(browser, clm.url));
    await hasRows(SIZE);
  });

  after(async () => {
    await browser?.close();
    await clm?.remove();
  });

  test("markup stays text, and the document stays small", async () => {
    const { clusters } = (await api.call("api/v1/fleet")).body;
    assert.equal(clusters.filter((row) => row.reason === "blocked").length, SIZE);
    assert.equal(await rows(page).first().getByRole("link").textContent(), `shop-10 ${MARKUP}`);
    await assertSmallAndClean();
  });

  test("it stays text without scripts too", async () => {
    const plain = await browser.newPage({ javaScriptEnabled: false });
    await plain.goto(clm.url);
    assert.ok((await plain.locator("pre").textContent()).includes(ODD_ID));
    assert.equal(await plain.locator(".planted").count(), 0);
    await plain.close();
  });

  test("a search finds one by id, alias or commit", async () => {
    for (const [text, id] of [["id-4321", "id-4321"], ["SHOP-2468", "id-2468"], ["feedbee", "id-1234"]]) {
      await page.getByRole("searchbox").fill(text);
      await page.locator(`#rows [data-id="${id}"]`).waitFor();
      assert.equal(await rows(page).count(), 1);
      assert.equal(new URL(page.url()).hash, `#q=${text}`);
    }
    await page.getByText("The history lacks it").waitFor();
    await page.getByRole("searchbox").fill("no such thing");
    await page.getByText("No cluster matches.").waitFor();
    await page.getByRole("link", { name: "Clear filters" }).click();
    await hasRows(SIZE);
  });

  test("filters and the order are in the address", async () => {
    await page.getByLabel("Filter by stage").selectOption("test");
    await hasRows(SIZE / 10);
    await show("stage=production&reason=blocked&state=waiting&sort=-name");
    await page.reload();
    await hasRows(SIZE - SIZE / 10);
    assert.equal(await rows(page).first().getAttribute("data-id"), "id-4999");
    await page.getByRole("link", { name: "Failed 0" }).click();
    await hasRows(0);
  });

  test("the last row can be scrolled to, and a poll leaves it there", async () => {
    await show("sort=name");
    await hasRows(SIZE);
    await page.locator("#table").evaluate((table) => table.scrollTo(0, table.scrollHeight));
    const last = page.locator(`#rows [data-id="id-${SIZE}"]`);
    await last.waitFor();
    const [table, row] = [await page.locator("#table").boundingBox(), await last.boundingBox()];
    assert.ok(row.y > table.y && row.y + row.height <= table.y + table.height + 1, "it is out of sight");
    await redrawn(page);
    assert.deepEqual(await last.boundingBox(), row);
    await assertSmallAndClean();
  });

  test("the keyboard reaches any cluster, and a poll leaves the focus", async () => {
    for (const key of ["/", "ArrowDown", "End", "ArrowUp"]) await page.keyboard.press(key);
    await redrawn(page);
    assert.equal(await focused(), "id-4999");
    await page.keyboard.press("Enter");
    await page.locator("#cluster").getByRole("heading", { name: "shop-4999" }).waitFor();
    await page.keyboard.press("Escape");
    await page.locator("#cluster").waitFor({ state: "hidden" });
    assert.equal(await focused(), "id-4999");
  });

  test("a cluster with an odd id has a link, and its problem stays text", async () => {
    await show(new URLSearchParams({ cluster: ODD_ID }));
    assert.equal(await page.getByRole("region", { name: "Problems" }).locator("p").textContent(), MARKUP);
    assert.ok((await page.locator(".facts").textContent()).includes(`production ${MARKUP}`));
    assert.match(await page.locator("#cluster .notice").textContent(), /cluster_update_block/);
    assert.equal((await api.call(`api/v1/clusters/${encodeURIComponent(ODD_ID)}`)).body.id, ODD_ID);
    await assertSmallAndClean();
  });

  test("orders are as described, and show as text", async () => {
    const revision = (await api.call("api/v1/status")).body.stages[0].head;
    const body = { revision, by: MARKUP, reason: MARKUP };
    assert.equal((await order("halt", body, "wrong")).status, 401);
    assert.equal((await order("halt", { unknown: 1 })).status, 400);
    assert.equal((await order("unknown", body)).status, 400);
    assert.equal((await order("rollback", { ...body, stage: "test" })).status, 422);
    for (const command of ["override", "halt"]) assert.equal((await order(command, body)).status, 200);
    await page.locator(".orders li").first().filter({ hasText: "Halted" }).filter({ hasText: MARKUP }).waitFor();
    await page.locator(".stage .badge", { hasText: "Halted" }).first().waitFor();
    await api.call("api/v1/status");
    await assertSmallAndClean();
  });

  test("a problem of the controller has a banner while it lasts", async () => {
    const banner = page.getByRole("alert").getByText("Policy problem");
    for (const [text, state] of [["stages: 7", "visible"], [POLICY, "hidden"]]) {
      await writeFile(join(clm.directory, "policy.yaml"), text);
      assert.equal((await pollNow()).status, 202);
      await banner.waitFor({ state });
    }
  });

  test("a standby and a controller that is not ready have banners", async () => {
    const { body } = await api.call("api/v1/status");
    for (const [change, text] of [[{ standby: true }, "is a standby"], [{ ready: false }, "is not ready"]]) {
      await page.route("**/api/v1/status", (route) => route.fulfill({ json: { ...body, ...change } }));
      await page.getByRole("alert").getByText(text).waitFor();
    }
    await page.unroute("**/api/v1/status");
  });

  test("nothing left the origin, and nothing went wrong", () => assert.deepEqual(faults, []));

  test("a link to an unknown cluster says so", async () => {
    await show("cluster=absent");
    await page.getByText("This controller has no such cluster.").waitFor();
  });

  test("an outage has a banner and keeps the last data, and the page recovers", async () => {
    const banner = page.getByRole("alert").getByText("The controller cannot be reached.");
    await clm.kill();
    await banner.waitFor();
    await hasRows(SIZE);
    await clm.start();
    await banner.waitFor({ state: "hidden" });
  });
});
