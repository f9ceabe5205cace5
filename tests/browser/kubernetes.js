// As much of a Kubernetes API server as it takes to apply ConfigMaps. Each cluster lives below a path of its own.

import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

const VERBS = ["get", "list", "patch"];
const resources = (groupVersion, kinds) => ({
  kind: "APIResourceList",
  groupVersion,
  resources: kinds.map((kind) => {
    const singularName = kind.toLowerCase();
    return { name: `${singularName}s`, singularName, kind, namespaced: kind !== "Node", verbs: VERBS };
  }),
});

const FIXED = {
  "/readyz": "ok",
  "/apis": { kind: "APIGroupList", groups: [{ name: "apps", versions: [{ groupVersion: "apps/v1", version: "v1" }] }] },
  "/api/v1": resources("v1", ["ConfigMap", "Node"]),
  "/apis/apps/v1": resources("apps/v1", ["Deployment"]),
  "/api/v1/nodes": { apiVersion: "v1", kind: "NodeList", metadata: { resourceVersion: "1" }, items: [] },
};

function refusal(code, reason, message) {
  return [code, { apiVersion: "v1", kind: "Status", status: "Failure", code, reason, message }];
}

/** Before each apply, `admit(cluster, object)` may take its time, and may give a reason to refuse it. */
export async function startKubernetes(admit) {
  const objects = new Map();

  async function answerTo(request) {
    const { pathname, searchParams } = new URL(request.url, "http://127.0.0.1");
    const [, cluster, path] = /^\/([^/]+)(.*)/.exec(pathname);
    if (request.method === "GET") {
      const found = FIXED[path] ?? objects.get(pathname);
      return found ? [200, found] : refusal(404, "NotFound", `${path} not found`);
    }
    if (request.method !== "PATCH") return refusal(405, "MethodNotAllowed", `${request.method} is not served`);
    const object = await json(request);
    const objection = await admit(cluster, object);
    if (objection) return refusal(422, "Invalid", objection);
    if (!searchParams.has("dryRun")) objects.set(pathname, object);
    return [200, object];
  }

  const server = createServer(async (request, response) => {
    const [code, body] = await answerTo(request).catch((error) => refusal(400, "BadRequest", error.message));
    response.writeHead(code, { "content-type": "application/json" }).end(JSON.stringify(body));
  }).listen(0, "127.0.0.1");
  await once(server, "listening");

  return {
    kubeconfig: (ids) => ({
      clusters: ids.map((name) => ({ name, cluster: { server: `http://127.0.0.1:${server.address().port}/${name}` } })),
      contexts: ids.map((name) => ({ name, context: { cluster: name } })),
    }),
    deleteConfigMap: (cluster, name) => objects.delete(`/${cluster}/api/v1/namespaces/default/configmaps/${name}`),
    close: () => server.close().closeAllConnections(),
  };
}
