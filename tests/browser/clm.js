// Runs the binary under test, which CLM_BINARY names.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

/** Only so that a broken test ends. The demo needs most of it. */
export const PATIENCE_MS = Number(process.env.CLM_PATIENCE_MS ?? 120_000);

/** No test may find real credentials, or reach AWS. */
const NO_AWS = {
  AWS_ENDPOINT_URL: "http://127.0.0.1:1",
  AWS_REGION: "eu-central-1",
  AWS_ACCESS_KEY_ID: "dummy",
  AWS_SECRET_ACCESS_KEY: "dummy",
  AWS_EC2_METADATA_DISABLED: "true",
};

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

/** Gives what `look` finds, once that is anything. */
export async function until(what, look) {
  for (const end = Date.now() + PATIENCE_MS; Date.now() < end; await sleep(100)) {
    const found = await look();
    if (found) return found;
  }
  throw new Error(`waited in vain for ${what}`);
}

/** Starts `clm` in a new directory, which `prepare` fills and `args` may depend on, and waits until it answers. */
export async function startClm(args, prepare = async () => {}) {
  if (!process.env.CLM_BINARY) throw new Error("CLM_BINARY is not set; run scripts/test-page PATH_TO_CLM");
  const directory = await mkdtemp(join(tmpdir(), "clm-page-"));
  await prepare(directory);
  const address = `127.0.0.1:${await freePort()}`;
  const url = `http://${address}/`;
  let child, ended;

  async function start() {
    let log = "";
    const given = typeof args === "function" ? args(directory) : args;
    child = spawn(resolve(process.env.CLM_BINARY), [...given, "--listen", address], {
      cwd: directory,
      env: { PATH: process.env.PATH, HOME: directory, TMPDIR: directory, ...NO_AWS },
      stdio: ["ignore", "ignore", "pipe"],
    });
    child.stderr.on("data", (text) => (log = (log + text).slice(-4000)));
    ended = new Promise((done) => child.on("close", done));
    await once(child, "spawn");
    await until("clm to listen", () => {
      if (child.exitCode !== null) throw new Error(`clm exited with ${child.exitCode}:\n${log}`);
      return fetch(`${url}healthz`).then((answer) => answer.ok, () => false);
    });
  }

  async function kill() {
    child.kill("SIGKILL");
    await ended;
  }

  async function remove() {
    await kill();
    await rm(directory, { recursive: true, force: true });
  }

  await start().catch(async (error) => {
    await remove();
    throw error;
  });
  return { url, directory, start, kill, remove, signal: (name) => child.kill(name) };
}
