// Stands before moto, and gives back what was stored where moto lacks a call or gets a field wrong.
import { once } from "node:events";
import { createServer, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import type { JsonObject } from "./cloudformation";

const LACKING = /^\/(clusters\/|2024-08-31\/functions\/[^/]+\/recursion-config)/;
const LAMBDA = /^\/2015-03-31\/(functions|event-source-mappings)\/?([^/?]*)$/;
const CLUSTER = { accessConfig: { authenticationMode: "API" }, resourcesVpcConfig: { endpointPublicAccess: true } };

const parse = (bytes: Buffer): JsonObject => JSON.parse(bytes.toString()) as JsonObject;

/** moto makes up a target and a role for every hook, and respaces a queue's redrive policy. */
function asAws(answer: string): string {
  return answer
    .replace(/<(NotificationTargetARN|RoleARN)>[^<]*<\/\1>/g, "")
    .replace(/"RedrivePolicy": "[^}]*}"/, (policy) => policy.replaceAll(" ", ""));
}

export async function withMissingCalls(moto: string): Promise<string> {
  const stored = new Map<string, JsonObject>([["/clusters/demo", { cluster: CLUSTER }]]);

  function store(path: string, body: JsonObject): JsonObject {
    const accessEntry = { ...body, clusterName: "demo", username: "made-up", createdAt: 1, modifiedAt: 1 };
    const [key, value] = body.principalArn ? [`${path}/${body.principalArn as string}`, { accessEntry }] : [path, body];
    stored.set(key, value);
    return value;
  }

  function withForgotten(name: string, asked: Buffer, answer: JsonObject): JsonObject {
    if (asked.length > 0) {
      const { LoggingConfig, ScalingConfig, FunctionResponseTypes } = parse(asked);
      const fields = JSON.parse(JSON.stringify({ LoggingConfig, ScalingConfig, FunctionResponseTypes })) as JsonObject;
      stored.set((answer.UUID ?? answer.FunctionName) as string, fields);
    }
    Object.assign((answer.Configuration ?? answer) as JsonObject, stored.get(name));
    for (const mapping of (answer.EventSourceMappings ?? []) as JsonObject[])
      Object.assign(mapping, stored.get(mapping.UUID as string));
    return answer;
  }

  async function answer(request: IncomingMessage): Promise<Response> {
    const { url = "", method = "GET" } = request;
    const [path, body] = [decodeURIComponent(url.replace(/\?.*/, "")), await buffer(request)];
    if (LACKING.test(path))
      return Response.json(method === "GET" ? (stored.get(path) ?? {}) : store(path, parse(body)));
    const headers = request.headers as Record<string, string>;
    const reply = await fetch(moto + url, { method, headers, body: body.length > 0 ? body : null });
    const name = LAMBDA.exec(path)?.[2];
    if (!reply.ok || reply.headers.has("smithy-protocol")) return reply;
    if (name === undefined)
      return new Response(asAws(await reply.text()), {
        status: reply.status,
        headers: { "content-type": reply.headers.get("content-type") ?? "" },
      });
    return Response.json(withForgotten(name, body, (await reply.json()) as JsonObject), { status: reply.status });
  }

  const server = createServer((request, response) => {
    answer(request)
      .then(async (reply) =>
        response.writeHead(reply.status, [...reply.headers].flat()).end(Buffer.from(await reply.arrayBuffer())),
      )
      .catch(() => response.destroy());
  }).listen(0, "127.0.0.1");
  // Closing an idle connection just as the provider reuses it would fail the apply, which does not retry.
  server.keepAliveTimeout = server.headersTimeout = server.requestTimeout = 0;
  await once(server, "listening");
  server.unref();
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}
