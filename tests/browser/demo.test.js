// The page while `clm demo` tells its story. The tests follow the story, and so run in order.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { after, before, describe, test } from "node:test";

import { assertText, isCutOff, launch, open, PHONE, rows } from "./browser.js";
import { startClm, until } from "./clm.js";
import { checkedClient } from "./contract.js";

describe("the demo", () => {
  let browser, clm, api, page, faults, story;

  /** Validates the API's answers until the story is over, and gives the last commit. */
  async function follow() {
    const paths = ["status", "fleet", "clusters", "clusters/prod-billing", "revisions"];
    const read = async (path) => (await api.call(`api/v1/${path}`)).body;
    let hasSeenBlocker = false;
    await until("the first poll", async () => (await read("fleet")).clusters.length);
    return until("the end of the story", async () => {
      const [status, , clusters] = await Promise.all(paths.map(read));
      hasSeenBlocker ||= clusters.some(({ update }) => update?.drains.some((drain) => drain.blockers.length));
      const isOver = status.stages.every((stage) => stage.proven === stage.head);
      return hasSeenBlocker && isOver && status.stages[0].head;
    });
  }

  before(async () => {
    browser = await launch();
    clm = await startClm(["demo"]);
    api = await checkedClient(clm.url);
    story = follow();
    // The test that awaits it reports the failure.
    story.catch(() => {});
    ({ page, faults } = await open(browser, clm.url, "#cluster=prod-billing"));
  });

  after(async () => {
    await browser?.close();
    await clm?.remove();
  });

  test("the stages appear as a pipeline, with soak and gates", async () => {
    const stages = page.getByRole("region", { name: "Stages" }).getByRole("listitem");
    await stages.nth(2).waitFor();
    assert.deepEqual(await stages.getByRole("heading").allTextContents(), ["test", "staging", "production"]);
    assert.match(await stages.first().innerText(), /Soak\s.*3s[^]*Gates\s+1 (pending|passing)/);
    await rows(page).nth(11).waitFor();
  });

  test("a cluster says which stage it waits for", async () => {
    await page.locator("#cluster .notice", { hasText: "Waiting for an earlier stage" }).waitFor();
  });

  test("the pod that holds a drain shows with its budget and its node", async () => {
    await page.locator("#cluster h2").selectText();
    await page.locator("#app")
      .filter({ has: page.locator("#rows [aria-rowindex='2']", { hasText: /prod-billing.*1 pod blocking/ }) })
      .filter({ has: page.locator(".blocker", { hasText: /ledger-0for \d+s.*Budget \S*ledger .*can never allow/ }) })
      .filter({ has: page.getByRole("img", { name: "draining, held by a pod" }) })
      .filter({ has: page.locator("[aria-current=step]", { hasText: "Workers" }) })
      .filter({ has: page.locator(".stage .hold", { hasText: "1 cluster: pods block a drain" }) })
      .filter({ has: page.getByRole("region", { name: "Warnings" }).getByText("ledger-0") })
      .waitFor();
  });

  test("every answer during the story is as described", () => story);

  test("the page follows to the end, and keeps the selection", async () => {
    const commit = (await story).slice(0, 7);
    await page.getByRole("link", { name: "Up to date 12" }).waitFor();
    await page.locator(".history li").first().filter({ hasText: `Succeededupdate ${commit}` }).waitFor();
    await assertText(page.locator("#vitals"), /Workers 0 of/);
    assert.equal(await page.evaluate(() => getSelection().toString()), "prod-billing");
  });

  test("a blocker that has cleared is no longer warned about", async () => {
    assert.doesNotMatch(await page.locator("#app").innerText(), /ledger-0|block a drain/);
  });

  test("a search says where a commit is", async () => {
    const commit = (await story).slice(0, 7);
    await page.getByRole("searchbox").fill(commit);
    await page.getByRole("heading", { name: `Commit ${commit} runs on 12 of 12 clusters` }).waitFor();
  });

  test("a filter that hides the commit's clusters does not deny them", async () => {
    await page.getByRole("link", { name: "Failed 0" }).click();
    await assertText(page.locator("#tally"), /^The filters hide the 12 clusters that the search found/);
    await page.goBack();
  });

  test("the timeline leads to the first commit, which every stage now includes", async () => {
    const { id, subject } = (await api.call("api/v1/revisions")).body.revisions.at(-1);
    await page.locator(".timeline li").last().filter({ hasText: subject }).getByRole("link").click();
    await page.getByRole("heading", { name: `${id.slice(0, 7)} is on 12 of 12 clusters, through a later` }).waitFor();
    assert.deepEqual(await page.locator(".standings .mark").allTextContents(), Array(3).fill("Included"));
    await rows(page).nth(11).waitFor({ state: "attached" });
  });

  test("a search finds the broken commit that was superseded", async () => {
    const { id } = (await api.call("api/v1/revisions")).body.revisions.find(({ subject }) => /broken/.test(subject));
    await page.getByRole("searchbox").fill(id.slice(0, 7));
    const card = page.getByRole("region", { name: "Release", exact: true });
    await assertText(card, new RegExp(`Commit ${id.slice(0, 7)} .*broken.*Superseded`, "s"));
    await card.getByRole("link", { name: "test-eu" }).click();
    await assertText(page.locator(".history li", { hasText: id.slice(0, 7) }), /Preempted.*has not joined/s);
  });

  test("on a phone the counts are on the first screen, and a search shows its results and can be undone", async () => {
    const phone = (await open(browser, clm.url, "", PHONE)).page;
    assert.equal(await isCutOff(phone.getByRole("link", { name: "Up to date 12" })), false);
    await rows(phone).first().click();
    await phone.getByRole("region", { name: "History" }).waitFor();
    await phone.getByRole("searchbox").pressSequentially("billing");
    assert.equal(await isCutOff(rows(phone).getByRole("link", { name: "prod-billing" })), false);
    await phone.goBack();
    await phone.getByRole("region", { name: "History" }).waitFor();
    await phone.close();
  });

  test("the routes that the page does not use are as described", async () => {
    const status = async (path, options) => (await api.call(path, options)).status;
    for (const path of ["healthz", "readyz", "metrics", "api/v1/openapi.json"]) assert.equal(await status(path), 200);
    assert.equal(await status("api/v1/clusters/absent"), 404);
    assert.equal(await status("api/v1/orders/halt", { method: "POST" }), 403);
    assert.equal(await status("api/v1/webhook", { method: "POST" }), 403);
  });

  test("it works below a proxy's prefix, on a phone, in the dark", async (t) => {
    const proxy = createServer((asked, answer) => {
      request(clm.url + asked.url.replace("/some/prefix/", ""), (reply) => {
        reply.pipe(answer.writeHead(reply.statusCode, reply.headers));
      }).on("error", () => answer.destroy()).end();
    }).listen(0, "127.0.0.1");
    t.after(() => proxy.close().closeAllConnections());
    await once(proxy, "listening");
    const base = `http://127.0.0.1:${proxy.address().port}/some/prefix/`;
    const phone = await open(browser, base, "", { viewport: { width: 360, height: 740 }, colorScheme: "dark" });
    const overflows = (element) => element.scrollWidth > element.clientWidth;
    await rows(phone.page).first().waitFor();
    assert.equal(await phone.page.locator("main").evaluate(overflows), false);
    await rows(phone.page).first().click();
    await phone.page.getByRole("region", { name: "History" }).waitFor();
    for (const part of ["html", "#cluster"]) assert.equal(await phone.page.locator(part).evaluate(overflows), false);
    assert.deepEqual(phone.faults, []);
    await phone.page.close();
  });

  test("nothing left the origin, and nothing went wrong", () => assert.deepEqual(faults, []));

  test("a hung demo stops looking live within seconds", async () => {
    clm.signal("SIGSTOP");
    await page.getByRole("alert").getByText("The controller does not answer.").waitFor({ timeout: 8000 });
  });
});
