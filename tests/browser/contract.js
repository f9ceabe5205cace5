// Checks the API's answers against the description that the binary serves.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";

import Ajv from "ajv/dist/2020.js";
import addFormats from "ajv-formats";

/** Gives a client that fails on any answer that is not as described. */
export async function checkedClient(base) {
  const description = process.env.CLM_PAGE_FROM_FOLDER
    ? JSON.parse(await readFile(new URL("../../crates/clm-web/openapi.json", import.meta.url)))
    : await (await fetch(`${base}api/v1/openapi.json`)).json();
  const ajv = addFormats(new Ajv({ allowUnionTypes: true })).addVocabulary(Object.keys(description));
  ajv.addSchema(description, "api");

  async function call(path, request = {}) {
    const method = request.method?.toLowerCase() ?? "get";
    const answer = await fetch(base + path, request);
    const [text, what] = [await answer.text(), `${method} /${path} with ${answer.status}`];
    const template = Object.keys(description.paths)
      .find((name) => new RegExp(`^${name.replace(/{\w+}/, "[^/]+")}$`).test(`/${path.split("?")[0]}`));
    const described = description.paths[template]?.[method]?.responses[answer.status];
    assert.ok(described, `${what} is not described: ${text.slice(0, 200)}`);
    if (!described.content) {
      assert.equal(text, "", `${what} has a body`);
      return { status: answer.status };
    }
    const type = answer.headers.get("content-type").split(";")[0];
    assert.ok(described.content[type], `${what} is not described as ${type}`);
    const pointer = ["paths", template, method, "responses", `${answer.status}`, "content", type, "schema"]
      .map((step) => encodeURIComponent(step.replaceAll("/", "~1")));
    const validate = ajv.getSchema(`api#/${pointer.join("/")}`);
    const body = type === "application/json" ? JSON.parse(text) : text;
    assert.ok(validate(body), `${what}: ${JSON.stringify(validate.errors)}`);
    return { status: answer.status, body };
  }

  return { call };
}
