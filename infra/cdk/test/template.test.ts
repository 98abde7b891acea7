// These hold for the construct too, since construct.test.ts shows that it creates the same resources.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { generatedFiles } from "../generate/files";
import { arn, ofType, properties, type JsonObject } from "./support/cloudformation";
import { ROOT } from "./support/paths";
import { deploySam, EVERY_OPTION, samTemplate } from "./support/sam";

const SPOT_NOTICE_SECONDS = 120;
const READERS = [
  ["EventsQueue", "Intake"],
  ["WakeQueue", "Worker"],
  ["SweepQueue", "Sweeper"],
] as const;

const stack = deploySam();
const full = deploySam(EVERY_OPTION);
const page = (name: string): string => readFileSync(join(ROOT, "docs", name), "utf8");

test("each stack has what infra/stack.yaml says", () => {
  const stale = [...generatedFiles()].filter(([path, text]) => readFileSync(path, "utf8") !== text);
  assert.deepEqual(
    stale.map(([path]) => path),
    [],
    'run "make stacks"',
  );
});

test("the stacks are compared with every parameter changed", () => {
  const changedElsewhere = ["ClusterName", "Shadow", "ZonalLaunch"];
  assert.deepEqual(
    new Set([...Object.keys(EVERY_OPTION), ...changedElsewhere]),
    new Set(Object.keys(samTemplate.Parameters ?? {})),
  );
});

test("the cluster's name is the only required parameter", () => {
  const required = Object.entries(samTemplate.Parameters ?? {}).filter(([, { Default }]) => Default === undefined);
  assert.deepEqual(Object.keys(Object.fromEntries(required)), ["ClusterName"]);
});

test("a crash leaves a second try inside a spot notice", () => {
  for (const [queue, reader] of READERS) {
    const visibility = Number(properties(stack, queue).VisibilityTimeout);
    assert.ok(visibility > Number(properties(stack, reader).Timeout), `${reader} could get a message twice at once`);
    assert.ok(visibility + 30 <= SPOT_NOTICE_SECONDS, `${queue} leaves the second try under 30 s`);
  }
});

test("ten minutes of trouble dead-letter nothing", () => {
  for (const [queue] of READERS) {
    const { VisibilityTimeout, RedrivePolicy } = properties(stack, queue);
    const lastTry = Number(VisibilityTimeout) * (Number((RedrivePolicy as JsonObject).maxReceiveCount) - 1);
    assert.ok(lastTry > 600, `${queue} gives up after ${lastTry} s`);
  }
});

test("each queue reaches its function at once, and one bad message fails alone", () => {
  for (const [queue, reader] of READERS) {
    const mapping = properties(stack, `${reader}Mapping`);
    assert.equal(mapping.EventSourceArn, arn("sqs", queue));
    assert.equal(mapping.FunctionName, `${reader}.Ref`);
    assert.equal(mapping.MaximumBatchingWindowInSeconds, undefined);
    assert.deepEqual(mapping.FunctionResponseTypes, ["ReportBatchItemFailures"]);
  }
});

test("Lambda does not cut a long chain of wake-ups", () => {
  assert.equal(properties(stack, "Worker").RecursiveLoop, "Allow");
});

test("no function has the recursion setting where Lambda lacks it", () => {
  for (const partition of ["aws-us-gov", "aws-cn"]) {
    for (const [, reader] of READERS)
      assert.equal(properties(deploySam({}, partition), reader).RecursiveLoop, undefined);
  }
});

test("the worker's concurrency is capped only on request, and intake's never", () => {
  assert.equal(properties(stack, "WorkerMapping").ScalingConfig, undefined);
  assert.deepEqual(properties(full, "WorkerMapping").ScalingConfig, { MaximumConcurrency: 4 });
  assert.equal(properties(full, "IntakeMapping").ScalingConfig, undefined);
});

test("the sweeper has 1,024 MB unless it is given another size", () => {
  assert.equal(properties(stack, "Sweeper").MemorySize, 1024);
  assert.equal(properties(full, "Sweeper").MemorySize, 2048);
});

test("a sweep ends before the next begins", () => {
  assert.equal(properties(stack, "SweepRule").ScheduleExpression, "rate(1 minute)");
  assert.ok(Number(properties(stack, "Sweeper").Timeout) < 60);
});

test("the canary enters through the events queue", () => {
  const [target] = properties(stack, "CanaryRule").Targets as JsonObject[];
  assert.equal(target?.Arn, arn("sqs", "EventsQueue"));
  assert.equal(target.Input, '{"offramp":"canary"}');
});

test("the events queue and its dead letters accept our rules and no other sender", () => {
  const rules = ofType(stack, "AWS::Events::Rule")
    .filter(([, { Targets }]) => (Targets as JsonObject[]).some(({ Arn }) => Arn === arn("sqs", "EventsQueue")))
    .map(([, { Name }]) => Name as string);
  assert.ok(rules.length > 0 && rules.every((name) => name.startsWith("offramp-0123456789ab-")), rules.join());
  const source = arn("events", "rule/offramp-0123456789ab-*");
  for (const [name, { PolicyDocument }] of ofType(stack, "AWS::SQS::QueuePolicy")) {
    const senders = ((PolicyDocument as JsonObject).Statement as JsonObject[])
      .filter(({ Effect }) => Effect === "Allow")
      .map(({ Condition }) => Condition);
    assert.deepEqual(senders, name.startsWith("Events") ? [{ ArnLike: { "aws:SourceArn": source } }] : [], name);
  }
});

test("each role enters the cluster in the group that the RBAC binds, with no access policy", () => {
  assert.deepEqual(
    ofType(stack, "AWS::EKS::AccessEntry").map(([, entry]) => entry),
    ["Worker", "Sweeper"].map((name) => ({
      ClusterName: "demo",
      PrincipalArn: properties(stack, name).Role,
      Type: "STANDARD",
      KubernetesGroups: ["offramp"],
    })),
  );
});

test("every alarm tells the topic, and has a runbook where it says", () => {
  const alarms = ofType(full, "AWS::CloudWatch::Alarm");
  const runbooks = [...page("alarms.md").matchAll(/^### (\w+)$/gm)].map(([, name]) => name?.toLowerCase());
  assert.deepEqual(
    alarms.map(
      ([, { AlarmDescription }]) => (AlarmDescription as string).split(`${EVERY_OPTION.DocsUrl}/alarms.md#`)[1],
    ),
    runbooks,
  );
  for (const [name, { AlarmActions }] of alarms) assert.deepEqual(AlarmActions, [EVERY_OPTION.AlarmTopicArn], name);
});

test("the docs list every parameter", () => {
  for (const name of Object.keys(samTemplate.Parameters ?? {})) {
    assert.ok(page("reference/stack.md").includes(`| \`${name}\` |`), name);
  }
});

test("parameters that cannot work are refused before anything is created", () => {
  const refusals: [Record<string, string>, RegExp][] = [
    [{ ClusterName: arn("eks", "cluster/demo") }, /ClusterName/],
    [{ ExtraTags: "team=*" }, /ExtraTags/],
    [{ Hooks: "one, two" }, /Hooks/],
    [{ WebhookUrlFrom: "https://hooks.example/secret" }, /WebhookUrlFrom/],
    [{ NotifyTopicArn: arn("sns", "ordered.fifo") }, /NotifyTopicArn/],
    [{ SubnetIds: EVERY_OPTION.SubnetIds }, /needs SecurityGroupIds/],
    [{ SecurityGroupIds: EVERY_OPTION.SecurityGroupIds }, /needs SubnetIds/],
    [{ NodeRoleArns: "arn:aws:iam::111122223333:role/*" }, /NodeRoleArns/],
    [{ NodeRoleArns: "arn:aws:iam::111122223333:instance-profile/workers" }, /NodeRoleArns/],
    [{ NodeRoleArns: EVERY_OPTION.NodeRoleArns.replace(",", ", ") }, /NodeRoleArns/],
    [{ PrometheusWorkspaceArns: "ws-0a1b" }, /PrometheusWorkspaceArns/],
    [{ WorkerConcurrency: "1" }, /WorkerConcurrency must be/],
    [{ WebhookFormat: "template" }, /needs WebhookTemplate/],
  ];
  for (const [parameters, message] of refusals) assert.throws(() => deploySam(parameters), message);
});
