// Stands before moto, and answers the calls that moto lacks by giving back what was stored.
import { once } from "node:events";
import { createServer, request as forward, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";
import type { JsonObject } from "./cloudformation";

const STORED = /^\/(clusters\/|2024-08-31\/functions\/[^/]+\/recursion-config)/;

export async function withMissingCalls(moto: string): Promise<string> {
  const stored = new Map<string, JsonObject>([
    [
      "/clusters/demo",
      { cluster: { accessConfig: { authenticationMode: "API" }, resourcesVpcConfig: { endpointPublicAccess: true } } },
    ],
  ]);

  async function answer(request: IncomingMessage): Promise<JsonObject> {
    const path = decodeURIComponent(request.url ?? "");
    if (request.method === "GET") return stored.get(path) ?? {};
    const body = (await json(request)) as JsonObject;
    if (!path.endsWith("/access-entries")) {
      stored.set(path, body);
      return body;
    }
    const accessEntry = { ...body, clusterName: "demo", username: "made-up", createdAt: 1, modifiedAt: 1 };
    stored.set(`${path}/${body.principalArn as string}`, { accessEntry });
    return { accessEntry };
  }

  const server = createServer((request, response) => {
    const { url = "", method, headers } = request;
    if (STORED.test(url)) {
      void answer(request).then((body) => response.end(JSON.stringify(body)));
      return;
    }
    const onward = forward(moto + url, { method, headers }, (reply) => {
      reply.pipe(response.writeHead(reply.statusCode ?? 500, reply.headers));
    });
    request.pipe(onward.on("error", () => response.destroy()));
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  server.unref();
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}
