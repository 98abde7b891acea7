// Holds the shipped roles against the AWS calls that the functions made in the end-to-end tests.
import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { allows, grantedActions, MANAGED, roleOf, type FunctionName } from "./support/iam";
import { FUNCTIONS, ROOT } from "./support/paths";
import { deploySam, EVERY_OPTION, WEBHOOK_SECRET } from "./support/sam";

/** Lambda makes these calls itself: it ships the logs and polls the queues. */
const USED_BY_LAMBDA = [
  "logs:CreateLogStream",
  "logs:PutLogEvents",
  "sqs:DeleteMessage",
  "sqs:GetQueueAttributes",
  "sqs:ReceiveMessage",
];

/** AWS checks these on whoever calls `autoscaling:LaunchInstances`. */
const NEEDED_TO_LAUNCH = ["ec2:CreateFleet", "ec2:DescribeLaunchTemplateVersions"];

/** EKS checks these on whoever updates a node group that has a launch template. */
const NEEDED_TO_UPDATE = ["ec2:CreateTags", "ec2:RunInstances"];

/** AWS checks the first when it stores an AMI. The second goes only to its own host, which no test can be. */
const NEVER_RECORDED = ["ec2:DescribeImages", "aps:QueryMetrics"];

// A webhook's URL has one source, so it takes two stacks to hold every permission.
const { ExtraTags, ImageParameters, NodeGroupUpdates, NotifyTopicArn, PromoteParameters, WebhookUrlFrom } =
  EVERY_OPTION;
const main = deploySam({
  ExtraTags,
  ImageParameters,
  NodeGroupUpdates,
  NotifyTopicArn,
  PromoteParameters,
  WebhookUrlFrom,
});
const stacks = [main, deploySam({ WebhookUrlFrom: WEBHOOK_SECRET })];

interface Call {
  readonly function: FunctionName;
  readonly action: string;
}

function recordedCalls(): Call[] {
  const directory = join(ROOT, "target/sandbox-calls");
  const files = existsSync(directory) ? readdirSync(directory) : [];
  const lines = new Set(files.flatMap((file) => readFileSync(join(directory, file), "utf8").split("\n")));
  lines.delete("");
  assert.ok(lines.size > 0, `${directory} holds no calls. The end-to-end tests record them: run "make test"`);
  return [...lines].map((line) => {
    const call = JSON.parse(line) as Call;
    assert.ok(FUNCTIONS.includes(call.function) && typeof call.action === "string", `not a call: ${line}`);
    return call;
  });
}

test("each call that a function made is allowed by its role", async () => {
  const denied = new Set<string>();
  for (const { function: name, action } of recordedCalls()) {
    const verdicts = await Promise.all(stacks.map((stack) => allows(stack, name, action, { tags: MANAGED })));
    if (!verdicts.includes(true)) denied.add(`${name} ${action}`);
  }
  assert.deepEqual([...denied], []);
});

test("no granted action goes unused", () => {
  const used = new Set(recordedCalls().map((call) => `${roleOf(main, call.function)} ${call.action}`));
  const granted = FUNCTIONS.flatMap((name) =>
    stacks
      .flatMap((stack) => grantedActions(stack, name))
      .filter(
        (action) => ![...USED_BY_LAMBDA, ...NEEDED_TO_LAUNCH, ...NEEDED_TO_UPDATE, ...NEVER_RECORDED].includes(action),
      )
      .map((action) => `${roleOf(main, name)} ${action}`),
  );
  assert.deepEqual([...new Set(granted.filter((grant) => !used.has(grant)))], []);
});
