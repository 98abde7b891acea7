// Sends events through moto's EventBridge, set up with the shipped rules.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { ofType, type JsonObject } from "./support/cloudformation";
import { Moto, type BusEvent } from "./support/moto";
import { ROOT } from "./support/paths";
import { deploySam } from "./support/sam";

let moto: Moto;
let queueUrl: string;

const delivered = (event: BusEvent): Promise<JsonObject[]> => moto.delivered(event, queueUrl);

before(
  async () => {
    moto = await Moto.start();
    queueUrl = (await moto.call("sqs", "CreateQueue", { QueueName: "EventsQueue" })).QueueUrl as string;
    for (const [name, { EventPattern, Targets }] of ofType(deploySam(), "AWS::Events::Rule")) {
      if (!EventPattern) continue;
      await moto.call("events", "PutRule", { Name: name, EventPattern: JSON.stringify(EventPattern) });
      await moto.call("events", "PutTargets", { Rule: name, Targets });
    }
  },
  { timeout: 300_000 },
);

after(() => {
  moto.stop();
});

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
