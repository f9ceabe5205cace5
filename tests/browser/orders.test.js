// Orders from the page, to a real controller. The tests follow one release, and so run in order.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";

import { assertText, launch, open } from "./browser.js";
import { startController } from "./controller.js";

describe("orders from the page", () => {
  let browser, controller, page;

  const button = (name, within = page) => within.getByRole("button", { name, exact: true });
  const production = () => page.locator(".stage", { has: page.getByRole("heading", { name: "production" }) });
  const dialog = () => page.getByRole("dialog");
  const orders = async () => (await controller.read("status")).orders.map((it) => `${it.order} ${it.by}: ${it.reason}`);

  async function signIn(token) {
    await button("Sign in").click();
    await dialog().getByLabel("Token").fill(token);
    await button("Sign in", dialog()).click();
  }

  async function order(verb, reason) {
    await button(verb, production()).click();
    await dialog().getByLabel("Reason").pressSequentially(reason);
    await button(verb, dialog()).click();
    await dialog().waitFor({ state: "detached" });
  }

  before(async () => {
    browser = await launch();
    controller = await startController({
      clusters: [{ id: "test-1", environment: "test" }, { id: "prod-1", environment: "production" }],
      policy: {
        stages: [{ name: "test", match: { environment: "test" } }, { name: "production", match: {}, approval: "manual" }],
      },
      tokens: "wall read for-reading\non-call order for-orders\n",
    });
    await controller.stage("production", (stage) => stage.awaiting_approval === controller.first);
    ({ page } = await open(browser, controller.clm.url));
  });

  after(async () => {
    await browser?.close();
    await controller?.remove();
  });

  test("a wrong token is refused, and one that only reads gets no buttons", async () => {
    await signIn("wrong");
    await assertText(dialog().getByRole("alert"), /missing or wrong/);
    await button("Cancel").click();
    await signIn("for-reading");
    await button("Sign out").waitFor();
    await production().getByText("needs approval").first().waitFor();
    assert.equal(await production().getByRole("button").count(), 0);
    await button("Sign out").click();
  });

  test("an order needs a reason and a confirmation, and is recorded under the token's name", async () => {
    await signIn("for-orders");
    await button("Approve", production()).click();
    await button("Approve", dialog()).click();
    await button("Cancel").click();
    assert.deepEqual(await orders(), []);
    await order("Approve", "change 47/11");
    assert.deepEqual(await orders(), ["approve on-call: change 47/11"]);
    assert.deepEqual(await page.context().cookies(), []);
  });

  test("a release is halted, resumed and rolled back", async () => {
    await controller.stage("production", (stage) => stage.proven === controller.first);
    const second = await controller.commit("Raise the quota", "second");
    await order("Approve", "go");
    await controller.stage("production", (stage) => stage.proven === second);
    await production().locator(`[data-command=halt][data-release="${second}"]`).waitFor();
    for (const verb of ["Halt", "Resume", "Roll back"]) await order(verb, "errors");
    assert.deepEqual((await orders()).slice(-3), ["halt", "resume", "rollback"].map((it) => `${it} on-call: errors`));
    await controller.stage("production", (stage) => stage.pinned && stage.target === controller.first);
  });

  test("a name that is claimed stands behind the token's own", async () => {
    const body = JSON.stringify({ revision: controller.first, by: "the-cto", reason: "no reason" });
    const headers = { authorization: "Bearer for-orders" };
    const answer = await controller.api.call("api/v1/orders/halt", { method: "POST", headers, body });
    assert.equal(answer.body.by, "on-call (for the-cto)");
    assert.deepEqual((await controller.api.call("api/v1/token", { headers })).body, { name: "on-call", role: "order" });
  });

  test("no other site can show the page in a frame", async () => {
    assert.match((await fetch(controller.clm.url)).headers.get("content-security-policy"), /frame-ancestors 'none'/);
  });
});
