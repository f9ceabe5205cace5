// A real controller with a git channel and clusters that answer, and what an operator does to it.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdir, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";

import { startClm, until } from "./clm.js";
import { checkedClient } from "./contract.js";
import { startKubernetes } from "./kubernetes.js";

const SECRET = "test-secret";
export const AUTHOR = "Ada &amp; Grace";

/** In one step, since the controller may read it at any time. */
async function store(directory, name, content) {
  await writeFile(join(directory, "draft"), JSON.stringify(content));
  await rename(join(directory, "draft"), join(directory, name));
}

/** Commits each subject with a value of the channel's one setting, publishes all at once, and gives the ids. */
async function pushTo(directory, changes) {
  const env = { PATH: process.env.PATH, HOME: directory, GIT_CONFIG_NOSYSTEM: "1" };
  const git = (...args) => promisify(execFile)("git", args, { cwd: join(directory, "channel"), env });
  await mkdir(join(directory, "channel/cluster/manifests/app"), { recursive: true });
  await git("init", "--initial-branch=draft");
  const ids = [];
  for (const [subject, value] of changes) {
    await store(directory, "channel/cluster/manifests/app/settings.yaml",
      { apiVersion: "v1", kind: "ConfigMap", metadata: { name: "settings", namespace: "default" }, data: { value } });
    await git("add", ".");
    await git("-c", `user.name=${AUTHOR}`, "-c", "user.email=ada@example.org", "commit", "--message", subject);
    ids.push((await git("rev-parse", "HEAD")).stdout.trim());
  }
  await git("branch", "--force", "main");
  return ids;
}

/** `admit(cluster, value)` sees each value on its way into a cluster, and may delay or refuse it. */
export async function startController({ clusters, policy, admit = () => {}, tokens = SECRET }) {
  const kubernetes = await startKubernetes((cluster, { data }) => data?.value && admit(cluster, data.value));
  const records = clusters.map((cluster) =>
    ({ provider: "kubernetes", channel: "main", lifecycle_status: "ready", config_items: {}, ...cluster }));
  let first;
  const clm = await startClm((directory) => [
    "controller", "--config-source", `main:git:${join(directory, "channel")}`, "--kubeconfig", "kubeconfig",
    "--rollout-policy", "policy.yaml", "--api-token-file", "tokens", "--webhook-secret-file", "secret",
    "--concurrent-updates", "4", "--interval", "1s",
  ], async (directory) => {
    [first] = await pushTo(directory, [["Add the settings", "first"]]);
    await store(directory, "clusters.yaml", { clusters: records });
    await store(directory, "policy.yaml", policy);
    await store(directory, "kubeconfig", kubernetes.kubeconfig(records.map(({ id }) => id)));
    await writeFile(join(directory, "secret"), SECRET);
    await writeFile(join(directory, "tokens"), tokens);
  }).catch((error) => {
    kubernetes.close();
    throw error;
  });

  const api = await checkedClient(clm.url);
  const read = async (path) => (await api.call(`api/v1/${path}`)).body;
  const post = (path, headers, body) =>
    api.call(`api/v1/${path}`, { method: "POST", headers, body: JSON.stringify(body) });

  /** Ends once the controller has read what was written before the call. */
  async function pollNow() {
    const { now } = await read("status");
    await post("webhook", { "x-gitlab-token": SECRET });
    await until("a poll", async () => Date.parse((await read("status")).last_polls.registry) > Date.parse(now));
  }

  async function push(changes) {
    const ids = await pushTo(clm.directory, changes);
    await pollNow();
    return ids;
  }

  return {
    clm,
    api,
    kubernetes,
    first,
    read,
    push,
    commit: async (subject, value) => (await push([[subject, value]]))[0],

    async setItems(id, items) {
      records.find((record) => record.id === id).config_items = items;
      await store(clm.directory, "clusters.yaml", { clusters: records });
      await pollNow();
    },

    async setPolicy(changes) {
      await store(clm.directory, "policy.yaml", { ...policy, ...changes });
      await pollNow();
    },

    async order(command, body) {
      const answer = await post(`orders/${command}`, { authorization: `Bearer ${SECRET}` }, { by: "on-call", ...body });
      assert.equal(answer.status, 200, JSON.stringify(answer.body));
      return answer.body;
    },

    async sync(id, options) {
      const answer = await post(`clusters/${id}/sync`, { authorization: `Bearer ${SECRET}` }, options);
      assert.equal(answer.status, 200, JSON.stringify(answer.body));
      return answer.body.drift;
    },

    /** Waits until the stage's report passes the check. */
    stage: (name, check) => until(`stage ${name} to pass ${check}`, async () =>
      (await read("status")).stages.find((stage) => stage.stage === name && check(stage))),

    /** Waits until the cluster's row passes the check. */
    row: (id, check) => until(`cluster ${id} to pass ${check}`, async () =>
      (await read("fleet")).clusters.find((row) => row.id === id && check(row))),

    async remove() {
      await clm.remove();
      kubernetes.close();
    },
  };
}
