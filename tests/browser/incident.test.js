// The page during a bad night with a real controller. The tests follow the story, and so run in order.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";

import { assertText, isCutOff, launch, open, PHONE, rows } from "./browser.js";
import { until } from "./clm.js";
import { AUTHOR, startController } from "./controller.js";

const LONG_NAMES = ["a", "b"].map((end) => `production-payments-europe-central-1-availability-zone-${end}`);
const REFUSAL = "the webhook quota.example.org denied the request: <b class=planted> is too large for this cluster";
const LEAP_DAY_WINDOW = { maintenance_window: "cron(0 0 29 2 *) 1m" };

const short = (id) => id.slice(0, 7);

describe("an incident", () => {
  let browser, controller, page, faults, phone;
  /** The commits, by the value that each sets. */
  const ids = {};
  let releaseSlowValue;
  const slowValue = new Promise((done) => (releaseSlowValue = done));

  const show = (route, on = page) => on.goto(`${controller.clm.url}#${new URLSearchParams(route)}`);
  const card = () => page.getByRole("region", { name: "Release", exact: true });
  const standing = (stage) => card().locator(".standings > li", { has: page.getByText(stage, { exact: true }) });
  const stageCard = (stage) => page.locator(".stage", { has: page.getByRole("heading", { name: stage }) });
  const entry = (id) => page.locator(".timeline li", { hasText: short(id) });
  const listed = () => rows(page).evaluateAll((all) => all.map((row) => row.dataset.id));

  /** The page would ask for one that has yet to be polled, and the browser would log the 404. */
  const known = (id) => until(`release ${id}`, async () => (await controller.read(`revisions/${id}`)).id);

  async function search(id) {
    await known(id);
    await page.getByRole("searchbox").fill(short(id));
    await card().getByRole("heading", { name: short(id) }).waitFor();
  }

  async function approve(id) {
    await controller.stage("production", (stage) => stage.awaiting_approval === id);
    await controller.order("approve", { revision: id, stage: "production", reason: "change 4711" });
  }

  before(async () => {
    browser = await launch();
    controller = await startController({
      clusters: [
        ...["test-1", "test-2"].map((id) => ({ id, environment: "test" })),
        ...["prod-1", ...LONG_NAMES].map((id) => ({ id, environment: "production" })),
      ],
      policy: {
        stages: [
          { name: "test", match: { environment: "test" } },
          { name: "production", match: {}, approval: "manual" },
        ],
      },
      admit: (cluster, value) => (value === "slow" ? slowValue : value === "bad" && cluster === "test-2" && REFUSAL),
    });
    ids.first = controller.first;
    await approve(ids.first);
    await controller.stage("production", (stage) => stage.proven === ids.first);
    ({ page, faults } = await open(browser, controller.clm.url));
    phone = await open(browser, controller.clm.url, "", PHONE);
  });

  after(async () => {
    await browser?.close();
    await controller?.remove();
  });

  test("on a phone the counts come first, and a long reason is whole", async () => {
    ids.bad = await controller.commit("Raise the quota <i class=planted>", "bad");
    await phone.page.getByRole("link", { name: "Failed 1" }).waitFor();
    for (const chip of await phone.page.getByRole("navigation").getByRole("link").all()) {
      const { y, height } = await chip.boundingBox();
      assert.ok(y + height < PHONE.viewport.height / 3, "a count is far down");
    }
    await phone.page.getByRole("link", { name: "Failed 1" }).click();
    const reason = rows(phone.page).getByText(REFUSAL);
    await reason.waitFor();
    assert.equal(await isCutOff(reason), false);
  });

  test("a search for a superseded bad commit gives its error and its clusters", async () => {
    ids.a = await controller.commit("Lower the quota again", "a");
    await controller.stage("test", (stage) => stage.proven === ids.a);
    await search(ids.bad);
    await assertText(standing("test"), new RegExp(`Superseded\\s+2 of 2.*${short(ids.a)}, which descends`, "s"));
    await assertText(card().getByRole("heading", { level: 2 }), /is on 2 of 5 clusters, through a later release/);
    await card().getByText("Raise the quota <i class=planted>").waitFor();
    await card().getByText(`by ${AUTHOR}`).waitFor();
    const error = card().getByRole("region", { name: "Errors" }).getByRole("listitem").filter({ hasText: REFUSAL });
    assert.deepEqual(await error.getByRole("link").allTextContents(), ["test-2"]);
    await assertText(card().getByRole("region", { name: "Orders" }), /Halted.*by clm: it failed on test-2/s);
    assert.deepEqual(await listed(), ["test-2", "test-1"]);
    await assertText(rows(page).first(), new RegExp(`Failed on ${short(ids.bad)}`));
    await assertText(rows(page).last(), new RegExp(`Got ${short(ids.bad)} \\d+\\w.* ago`));

    await error.getByRole("link").click();
    await page.locator(".history li", { hasText: short(ids.bad) }).filter({ hasText: REFUSAL }).waitFor();
    assert.equal(await page.locator(".planted").count(), 0);
    await page.keyboard.press("Escape");
  });

  test("with one commit awaiting approval and the next halted, only the first has the command", async () => {
    ids.slow = await controller.commit("Switch the resolver", "slow");
    await controller.stage("test", (stage) => stage.target === ids.slow);
    await controller.order("halt", { revision: ids.slow, reason: "DNS errors" });
    releaseSlowValue();
    await search(ids.slow);
    for (const stage of ["test", "production"]) await assertText(standing(stage), /Halted/);
    assert.doesNotMatch(await card().innerText(), /approv/);

    const command = new RegExp(`clm approve ${short(ids.a)}`);
    await assertText(stageCard("production"), new RegExp(`${short(ids.a)} needs approval`));
    assert.match(await stageCard("production").innerText(), command);
    assert.ok(!(await stageCard("production").innerText()).includes(short(ids.slow)));
    await search(ids.a);
    await assertText(standing("production"), /Needs approval/);
    assert.match(await standing("production").innerText(), command);
  });

  test("the timeline has each release, newest first, and leads to it", async () => {
    await show({});
    await assertText(entry(ids.slow), /Switch the resolver.*Halted/s);
    await assertText(entry(ids.a), /Needs approval/);
    await assertText(entry(ids.bad), /Ada.*Failed on 1 cluster/s);
    await assertText(entry(ids.first), /on 5 of 5.*Target of production/s);
    const order = await page.locator(".timeline li a").allTextContents();
    assert.deepEqual(order, [ids.slow, ids.a, ids.bad, ids.first].map(short));
    await entry(ids.first).getByRole("link").click();
    await assertText(standing("test"), /Included/);
    await assertText(standing("production"), /Done\s+3 of 3/);
  });

  test("a filter that hides a commit's clusters says so", async () => {
    await page.getByRole("link", { name: "Failed 0" }).click();
    await assertText(page.locator("#tally"), /The filters hide the 5 clusters that the search found/);
    await page.getByRole("link", { name: "Search without filters" }).click();
    await rows(page).nth(4).waitFor();
  });

  test("a stage says that a freeze, a block or a window holds it", async () => {
    await show({});
    const freeze = { name: "year-end", from: "2020-01-01", until: "2999-01-01", stages: ["production"] };
    await controller.setPolicy({ freezes: [freeze] });
    await approve(ids.a);
    await assertText(stageCard("production"), /Frozen.*3 clusters: the freeze year-end is on\. That ends in \d+d/s);

    await controller.setItems("prod-1", { cluster_update_block: "true" });
    await controller.row("prod-1", (row) => row.reason === "blocked");
    await controller.setPolicy({});
    await assertText(stageCard("production"), /Blocked.*2 of 3 done.*1 cluster: .*cluster_update_block/s);

    await controller.setItems("prod-1", LEAP_DAY_WINDOW);
    await assertText(stageCard("production"), /Window closed.*1 cluster: the maintenance window is closed\. That/s);
    await stageCard("production").getByRole("link", { name: "1 cluster" }).click();
    await page.locator("#table[aria-rowcount='2']").waitFor();
    assert.deepEqual(await listed(), ["prod-1"]);
  });

  test("the focus stays in the table when its row leaves", async () => {
    await rows(page).getByRole("link").focus();
    await controller.setItems("prod-1", {});
    await rows(page).waitFor({ state: "detached" });
    assert.equal(await page.evaluate(() => document.activeElement.id), "table");
    await controller.stage("production", (stage) => stage.proven === ids.a);
  });

  test("after a rollback, the bad commit is leaving and the good one is coming back", async () => {
    await controller.setItems("prod-1", LEAP_DAY_WINDOW);
    await search(ids.a);
    await controller.order("rollback", { stage: "production", to: ids.first, reason: "timeouts" });
    await assertText(standing("production"), /Rolling back\s+1 of 3.*still on 1 cluster.*window is closed/s);
    const both = new RegExp(`Rolling back.*back to ${short(ids.first)}\\s+from ${short(ids.a)}`, "s");
    await assertText(stageCard("production"), both);
    assert.doesNotMatch(await page.locator("main").innerText(), /not here/i);

    await search(ids.first);
    await assertText(standing("production"), /Being restored/);
    await controller.setItems("prod-1", {});
    await assertText(standing("production"), /Restored\s+3 of 3/);
    assert.doesNotMatch(await entry(ids.first).innerText(), /Rolled back|Halted/);
    await search(ids.a);
    await assertText(standing("production"), /Rolled back\s+0 of 3/);
  });

  test("rows stay under the pointer, and are sorted again once it leaves", async () => {
    await show({ stage: "production" });
    await page.locator("#table[aria-rowcount='4']").waitFor();
    const row = page.locator(`#rows [data-id="prod-1"]`);
    await row.hover();
    const before = await row.boundingBox();
    await controller.setItems("prod-1", { cluster_update_block: "true" });
    // Its banner pushes everything down.
    await controller.setPolicy({ stages: 7 });
    await page.getByRole("alert").getByText("Policy problem").waitFor();
    await assertText(row, /Updates are blocked/);
    assert.ok(Math.abs((await row.boundingBox()).y - before.y) <= 1, "the row has moved");
    await page.getByText("The rows keep their places").waitFor();
    await page.getByRole("searchbox").hover();
    await page.locator(`#rows [data-id="prod-1"][aria-rowindex="4"]`).waitFor();
    await controller.setPolicy({});
  });

  test("the focus goes to the next row when its own leaves", async () => {
    await controller.setItems(LONG_NAMES[0], { cluster_update_block: "true" });
    await show({ reason: "blocked" });
    await rows(page).nth(1).waitFor();
    await rows(page).first().getByRole("link").focus();
    await controller.setItems("prod-1", {});
    await page.locator("#table[aria-rowcount='2']").waitFor();
    assert.equal(await page.evaluate(() => document.activeElement.title), LONG_NAMES[0]);
    await controller.setItems(LONG_NAMES[0], {});
  });

  test("long names that differ only at the end are whole at any width", async () => {
    for (const on of [page, phone.page]) {
      await show({ q: "payments" }, on);
      for (const name of LONG_NAMES) assert.equal(await isCutOff(rows(on).getByRole("link", { name })), false);
      const [upper, lower] = await Promise.all((await rows(on).all()).map((row) => row.boundingBox()));
      assert.equal(Math.round(upper.y + upper.height), Math.round(lower.y));
    }
  });

  test("on a phone a search closes the cluster that would hide its results", async () => {
    await show({ cluster: "prod-1" }, phone.page);
    await phone.page.getByRole("region", { name: "History" }).waitFor();
    await phone.page.getByRole("searchbox").pressSequentially("test-2");
    assert.equal(await isCutOff(rows(phone.page).getByRole("link", { name: "test-2" })), false);
    await phone.page.goBack();
    await phone.page.getByRole("region", { name: "History" }).waitFor();
    assert.deepEqual(phone.faults, []);
    await phone.page.close();
  });

  test("Back undoes a whole search, and stays on the site", async () => {
    const fresh = (await open(browser, controller.clm.url)).page;
    await rows(fresh).nth(4).waitFor();
    await fresh.getByRole("searchbox").pressSequentially("test-1");
    await fresh.locator("#table[aria-rowcount='2']").waitFor();
    await fresh.goBack();
    assert.equal(fresh.url(), controller.clm.url);
    await rows(fresh).nth(4).waitFor();
    assert.equal(await fresh.getByRole("searchbox").inputValue(), "");
    await fresh.close();
  });

  test("a registry edit is a release of its own, and so is a push of several commits", async () => {
    const [early, fix] = await controller.push([["Prepare the fix", "prepared"], ["Fix the resolver", "fixed"]]);
    await controller.stage("test", (stage) => stage.target === fix);
    await known(early);
    await page.getByRole("searchbox").fill(short(early));
    await assertText(card().getByRole("region", { name: "Commits" }), /Fix the resolver.*Prepare the fix/s);

    for (const revision of [ids.a, ids.slow]) {
      await controller.order("resume", { revision, fixed_by: fix, reason: "fixed" });
    }
    await approve(fix);
    await controller.stage("production", (stage) => stage.proven === fix);
    await controller.setItems("prod-1", { replicas: "3" });
    const { awaiting_approval: edit } = await controller.stage("production", (stage) => stage.awaiting_approval);
    await search(edit);
    await assertText(card(), new RegExp(`Registry edit ${short(edit)}.*on commit ${short(fix)}`, "s"));
    await assertText(card().getByRole("region", { name: "Edits" }), /prod-1: config_items.replicas/);
    await assertText(standing("production"), new RegExp(`Needs approval.*clm approve ${short(edit)}`, "s"));
    await approve(edit);
    await assertText(stageCard("production"), new RegExp(`Done.*${short(edit)}.*3 of 3 done`, "s"));
    await assertText(card().getByRole("region", { name: "Orders" }), new RegExp(`Approved\\s+${short(edit)}`));
  });

  test("a cluster that has lost an object is not up to date, until a sync has put that back", async () => {
    controller.kubernetes.deleteConfigMap("prod-1", "settings");
    assert.deepEqual((await controller.sync("prod-1", { dry_run: true })).counts, { missing: 1 });
    await show({ cluster: "prod-1" });
    await assertText(rows(page).first(), /prod-1.*Drifted.*ConfigMap default\/settings is missing/s);
    const drift = page.getByRole("region", { name: "Drift" });
    await assertText(drift, /ConfigMap default\/settings is missing/);

    await controller.sync("prod-1", {});
    await assertText(drift, /Repaired: ConfigMap default\/settings/);
    await assertText(page.locator("#cluster header"), /Up to date/);
    await show({});
  });

  test("the answers about releases are as described", async () => {
    const { revisions } = await controller.read("revisions");
    for (const { id } of revisions) assert.equal((await controller.read(`revisions/${id}`)).id, id);
    assert.equal((await controller.read("revisions?limit=2")).revisions.length, 2);
    assert.equal((await controller.api.call("api/v1/revisions/0000000")).status, 404);
    assert.equal((await controller.api.call("api/v1/revisions?limit=many")).status, 400);
    await controller.read("clusters");
  });

  test("nothing left the origin, and nothing went wrong", () => assert.deepEqual(faults, []));

  test("a search for an unknown commit says so", async () => {
    await page.getByRole("searchbox").fill("0000000");
    await page.getByText("no release in the controller's history").waitFor();
  });

  test("a hung controller stops looking live within seconds, and is described in plain words", async () => {
    controller.clm.signal("SIGSTOP");
    await page.getByText("Offline").waitFor({ timeout: 8000 });
    await assertText(page.getByRole("alert"), /^The controller does not answer\. It may be stuck/);
    controller.clm.signal("SIGCONT");
    await page.getByText("Live", { exact: true }).waitFor();
    await controller.clm.kill();
    await assertText(page.getByRole("alert"), /^The controller cannot be reached\. It may be restarting/);
  });

  test("the error of the bad commit outlasts a restart", async () => {
    await controller.clm.start();
    await page.getByText("Live", { exact: true }).waitFor();
    await search(ids.bad);
    await card().getByText(REFUSAL).waitFor();
  });
});
