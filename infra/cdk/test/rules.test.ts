// Sends events through moto's EventBridge, set up with the shipped rules.
import assert from "node:assert/strict";
import { spawn, type ChildProcess } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { ACCOUNT, ofType, REGION, type JsonObject } from "./support/cloudformation";
import { offlineEnvironment } from "./support/offline";
import { pythonTool, ROOT } from "./support/paths";
import { deploySam } from "./support/sam";

interface BusEvent {
  source: string;
  "detail-type": string;
  detail: JsonObject;
}

let moto: ChildProcess | undefined;
let endpoint: string;
let queueUrl: string;

async function startMoto(): Promise<string> {
  const child = spawn(pythonTool("moto_server"), ["--host", "127.0.0.1", "--port", "0"], {
    env: { ...(await offlineEnvironment()), MOTO_ACCOUNT_ID: ACCOUNT },
    stdio: ["ignore", "ignore", "pipe"],
  });
  moto = child;
  return new Promise((resolve, reject) => {
    let log = "";
    child.stderr.on("data", (chunk: Buffer) => {
      log += chunk.toString();
      const address = /(http:\/\/127\.0\.0\.1:\d+)\D/.exec(log)?.[1];
      if (address) resolve(address);
    });
    child.on("error", reject);
    child.on("exit", () => {
      reject(new Error(`moto_server ended:\n${log}`));
    });
  });
}

async function aws(service: "events" | "sqs", operation: string, input: object): Promise<JsonObject> {
  const [prefix, version] = service === "events" ? ["AWSEvents", "1.1"] : ["AmazonSQS", "1.0"];
  const response = await fetch(endpoint, {
    method: "POST",
    headers: {
      "content-type": `application/x-amz-json-${version}`,
      "x-amz-target": `${prefix}.${operation}`,
      // moto reads the service and the region from here, and checks no signature.
      authorization: `AWS4-HMAC-SHA256 Credential=made-up/20260101/${REGION}/${service}/aws4_request, SignedHeaders=host, Signature=0`,
    },
    body: JSON.stringify(input),
  });
  const body = await response.text();
  assert.ok(response.ok, `${operation}: ${body}`);
  return JSON.parse(body || "{}") as JsonObject;
}

/** The details that reach the events queue. moto delivers before it answers. */
async function delivered(event: BusEvent): Promise<JsonObject[]> {
  const entry = { Source: event.source, DetailType: event["detail-type"], Detail: JSON.stringify(event.detail) };
  assert.equal((await aws("events", "PutEvents", { Entries: [entry] })).FailedEntryCount, 0);
  const answer = await aws("sqs", "ReceiveMessage", {
    QueueUrl: queueUrl,
    MaxNumberOfMessages: 10,
    VisibilityTimeout: 3600,
  });
  return ((answer.Messages ?? []) as JsonObject[]).map(({ Body }) => (JSON.parse(Body as string) as BusEvent).detail);
}

before(
  async () => {
    endpoint = await startMoto();
    queueUrl = (await aws("sqs", "CreateQueue", { QueueName: "EventsQueue" })).QueueUrl as string;
    for (const [name, { EventPattern, Targets }] of ofType(deploySam(), "AWS::Events::Rule")) {
      if (!EventPattern) continue;
      await aws("events", "PutRule", { Name: name, EventPattern: JSON.stringify(EventPattern) });
      await aws("events", "PutTargets", { Rule: name, Targets });
    }
  },
  { timeout: 300_000 },
);

after(() => moto?.kill());

const samples = new Map(
  readdirSync(join(ROOT, "events"))
    .filter((file) => file.endsWith(".json"))
    .map((file) => [file, JSON.parse(readFileSync(join(ROOT, "events", file), "utf8")) as BusEvent] as const)
    .filter(([, event]) => "detail-type" in event),
);

for (const [file, event] of samples) {
  const ignored = file.startsWith("ignored-");
  test(`${file} ${ignored ? "matches no rule" : "reaches the queue once"}`, async () => {
    assert.deepEqual(await delivered(event), ignored ? [] : [event.detail]);
  });
}

test("each type of event that a rule names has a sample", () => {
  const sampled = [...samples]
    .filter(([file]) => !file.startsWith("ignored-"))
    .map(([, event]) => event["detail-type"]);
  const named = ofType(deploySam(), "AWS::Events::Rule").flatMap(
    ([, { EventPattern }]) => (EventPattern as JsonObject | undefined)?.["detail-type"] ?? [],
  );
  assert.deepEqual(new Set(sampled), new Set(named));
});

test("an event that differs from a handled one in one field matches no rule", async () => {
  const changes: [string, JsonObject][] = [
    ["EC2 Instance State-change Notification", { state: "pending" }],
    ["EC2 Instance-terminate Lifecycle Action", { LifecycleHookName: "Terminate-LC-Hook" }],
    ["AWS Health Event", { service: "RDS" }],
    ["AWS Health Event", { eventTypeCategory: "accountNotification" }],
    ["AWS Health Event", { eventScopeCode: "PUBLIC" }],
    ["AWS Health Event", { eventRegion: "us-east-2" }],
  ];
  for (const [type, change] of changes) {
    const [, event] =
      [...samples].find(([file, sample]) => !file.startsWith("ignored-") && sample["detail-type"] === type) ?? [];
    assert.ok(event, `there is no sample of ${type}`);
    assert.deepEqual(await delivered({ ...event, detail: { ...event.detail, ...change } }), [], JSON.stringify(change));
    assert.deepEqual(await delivered({ ...event, source: "other.app" }), []);
  }
});
