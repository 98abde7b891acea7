import assert from "node:assert/strict";
import { test } from "node:test";
import { ACCOUNT, arn, properties, REGION, type Deployed } from "./support/cloudformation";
import { allows, grantedActions, MANAGED, type Call, type FunctionName, type Tags } from "./support/iam";
import { FUNCTIONS } from "./support/paths";
import { CLUSTER, deploySam, EVERY_OPTION, WEBHOOK_SECRET } from "./support/sam";

const GROUP_CHANGES = [
  "autoscaling:CompleteLifecycleAction",
  "autoscaling:RecordLifecycleActionHeartbeat",
  "autoscaling:SetDesiredCapacity",
  "autoscaling:TerminateInstanceInAutoScalingGroup",
  "autoscaling:UpdateAutoScalingGroup",
];
const INSTANCE_CHANGES = ["ec2:RebootInstances", "ec2:TerminateInstances"];
const CHANGES = [...GROUP_CHANGES, ...INSTANCE_CHANGES];
const NTH: Tags = { "aws-node-termination-handler/managed": "" };
/** A service makes the call with its caller's permissions. */
const FORWARDED = { "aws:ViaAWSService": "true" };

const plain = deploySam();
const full = deploySam(EVERY_OPTION);

async function allowedChanges(stack: Deployed, tags: Tags): Promise<string[]> {
  const verdicts = await Promise.all(CHANGES.map((action) => allows(stack, "worker", action, { tags })));
  return CHANGES.filter((_, index) => verdicts[index]);
}

test("groups and instances tagged for our cluster can be changed", async () => {
  assert.deepEqual(await allowedChanges(plain, MANAGED), CHANGES);
});

test("an untagged group or instance, or another cluster's, cannot be changed", async () => {
  const strangers: Tags[] = [
    {},
    { "offramp/managed": "other" },
    { "offramp/managed": `${CLUSTER}-2` },
    NTH,
    { ...NTH, "kubernetes.io/cluster/other": "owned", "eks:cluster-name": "other" },
  ];
  for (const stack of [plain, full]) {
    for (const tags of strangers) assert.deepEqual(await allowedChanges(stack, tags), [], JSON.stringify(tags));
  }
});

test("the cluster's own tag opens a group only when extra tags are set", async () => {
  const ours: Tags[] = [{ [`kubernetes.io/cluster/${CLUSTER}`]: "owned" }, { "eks:cluster-name": CLUSTER }];
  for (const tags of ours) {
    assert.deepEqual(await allowedChanges(plain, tags), []);
    assert.deepEqual(await allowedChanges(full, tags), CHANGES);
    assert.deepEqual(await allowedChanges(full, { ...tags, "offramp/managed": "other" }), []);
  }
});

test("with extra tags, the tags that EKS and Karpenter put on an instance open it", async () => {
  for (const key of ["aws:eks:cluster-name", "eks:eks-cluster-name"]) {
    assert.deepEqual(await allowedChanges(full, { [key]: CLUSTER }), INSTANCE_CHANGES);
    assert.deepEqual(await allowedChanges(full, { [key]: "other" }), []);
  }
});

test("a launch into a zone takes three actions, reaches only our groups, and can be left out", async () => {
  const launch = "autoscaling:LaunchInstances";
  assert.equal(await allows(plain, "worker", launch, { tags: MANAGED }), true);
  assert.equal(await allows(full, "worker", launch, { tags: { "offramp/managed": "other" } }), false);
  assert.equal(await allows(full, "sweeper", launch, { tags: MANAGED }), false);
  const without = grantedActions(deploySam({ ZonalLaunch: "false" }), "worker");
  assert.deepEqual(
    grantedActions(plain, "worker").filter((action) => !without.includes(action)),
    [launch, "ec2:CreateFleet", "ec2:DescribeLaunchTemplateVersions"],
  );
});

test("a fleet can be created only for a launch through Auto Scaling, in the stack's region", async () => {
  const resource = arn("ec2", "fleet/*");
  for (const stack of [plain, full]) {
    assert.equal(await allows(stack, "worker", "ec2:CreateFleet", { resource }), false);
    assert.equal(await allows(stack, "worker", "ec2:CreateFleet", { resource, context: FORWARDED }), true);
    const context = { ...FORWARDED, "aws:RequestedRegion": "us-east-2" };
    assert.equal(await allows(stack, "worker", "ec2:CreateFleet", { resource, context }), false);
  }
});

test("node roles let a group's launch run, tag and pass only those roles, and the code launch nothing", async () => {
  const toEc2 = { "iam:PassedToService": "ec2.amazonaws.com" };
  const role = (name: string): string => `arn:aws:iam::${ACCOUNT}:role/${name}`;
  const needed: [string, Call][] = [
    ["ec2:RunInstances", { context: FORWARDED }],
    ["ec2:RunInstances", { context: FORWARDED, resource: `arn:aws:ec2:${REGION}::image/ami-0aaaa1111` }],
    ["ec2:CreateTags", { context: { "ec2:CreateAction": "CreateFleet" } }],
    ["ec2:CreateTags", { context: { "ec2:CreateAction": "RunInstances" } }],
    ["iam:PassRole", { resource: role("workers"), context: toEc2 }],
    ["iam:PassRole", { resource: role("nodes/batch"), context: toEc2 }],
    ["ssm:GetParameters", { resource: arn("ssm", "parameter/amis/web") }],
  ];
  const refused: [string, Call][] = [
    ["ec2:RunInstances", {}],
    // Otherwise the role could give any instance the tag that lets it be terminated.
    ["ec2:CreateTags", {}],
    ["ec2:CreateTags", { context: FORWARDED }],
    ["iam:PassRole", { resource: role("admin"), context: toEc2 }],
    ["iam:PassRole", { resource: role("workers"), context: { "iam:PassedToService": "lambda.amazonaws.com" } }],
    ["ssm:GetParameters", { resource: EVERY_OPTION.WebhookUrlFrom }],
  ];
  const without = Object.entries({ NodeRoleArns: "", ZonalLaunch: "false", Shadow: "true" }).map(([name, value]) =>
    deploySam({ ...EVERY_OPTION, [name]: value }),
  );
  for (const [action, call] of needed) {
    assert.equal(await allows(full, "worker", action, call), true, action);
    for (const stack of without) assert.equal(await allows(stack, "worker", action, call), false, action);
  }
  for (const [action, call] of refused) assert.equal(await allows(full, "worker", action, call), false, action);
});

test("node group updates take four actions, for the sweeper alone, and only when they are switched on", () => {
  const added = (name: FunctionName, parameters: Record<string, string>): string[] => {
    const without = grantedActions(deploySam(parameters), name);
    const actions = grantedActions(deploySam({ ...parameters, NodeGroupUpdates: "true" }), name);
    return actions.filter((action) => !without.includes(action));
  };
  assert.deepEqual(added("sweeper", {}), [
    "ec2:CreateTags",
    "ec2:RunInstances",
    "eks:DescribeUpdate",
    "eks:UpdateNodegroupVersion",
  ]);
  assert.match(JSON.stringify(properties(plain, "SweepRole")), /GetParameters"[^}]*::parameter\/aws\/service\/\*/);
  assert.deepEqual([added("worker", {}), added("sweeper", { Shadow: "true" })], [[], []]);
});

test("the sweeper updates only our cluster's node groups, and can itself launch and tag nothing", async () => {
  const resource = arn("eks", `nodegroup/${CLUSTER}-2/workers/0123`);
  const cases: [string, Call, boolean][] = [
    ["eks:UpdateNodegroupVersion", {}, true],
    ["eks:UpdateNodegroupVersion", { resource }, false],
    ["eks:DescribeUpdate", {}, true],
    ["eks:DescribeUpdate", { resource }, false],
    ["ec2:RunInstances", { context: FORWARDED }, true],
    ["ec2:RunInstances", {}, false],
    ["ec2:CreateTags", { context: { "ec2:CreateAction": "RunInstances" } }, true],
    ["ec2:CreateTags", {}, false],
  ];
  for (const [action, call, expected] of cases) {
    assert.equal(await allows(full, "sweeper", action, call), expected, `${action} ${JSON.stringify(call)}`);
  }
});

test("gates query the named Prometheus workspaces, or else those of the stack's account and region", async () => {
  const [named, local] = [EVERY_OPTION.PrometheusWorkspaceArns, arn("aps", "workspace/ws-2c3d")];
  const ours = named.replace("444455556666", ACCOUNT);
  const inOtherRegion = deploySam({ PrometheusWorkspaceArns: `${named},${ours}` });
  for (const name of FUNCTIONS) {
    assert.equal(await allows(plain, name, "aps:QueryMetrics", { resource: local }), true);
    assert.equal(await allows(plain, name, "aps:QueryMetrics", { resource: ours }), false);
    assert.equal(await allows(inOtherRegion, name, "aps:QueryMetrics", { resource: ours }), true);
    assert.equal(await allows(inOtherRegion, name, "aps:QueryMetrics", { resource: local }), false);
  }
});

test("the sweeper changes no group or instance", async () => {
  for (const action of CHANGES) assert.equal(await allows(full, "sweeper", action, { tags: MANAGED }), false, action);
});

test("no function can look up another cluster or write to the events queue", async () => {
  for (const name of FUNCTIONS) {
    assert.equal(await allows(full, name, "eks:DescribeCluster"), true);
    assert.equal(await allows(full, name, "eks:DescribeCluster", { resource: arn("eks", "cluster/other") }), false);
    assert.equal(await allows(full, name, "sqs:SendMessage"), true);
    assert.equal(await allows(full, name, "sqs:SendMessage", { resource: arn("sqs", "EventsQueue") }), false);
  }
});

test("only the sweeper reads the webhook's URL, and only from where it is kept", async () => {
  const inSecret = deploySam({ WebhookUrlFrom: WEBHOOK_SECRET });
  assert.equal(await allows(full, "sweeper", "ssm:GetParameter"), true);
  assert.equal(await allows(full, "sweeper", "ssm:GetParameter", { resource: arn("ssm", "parameter/other") }), false);
  assert.equal(await allows(full, "worker", "ssm:GetParameter"), false);
  assert.equal(await allows(inSecret, "sweeper", "secretsmanager:GetSecretValue"), true);
  assert.ok(!grantedActions(inSecret, "sweeper").includes("ssm:GetParameter"));
  assert.ok(!grantedActions(full, "sweeper").includes("secretsmanager:GetSecretValue"));
});

test("only the sweeper promotes an AMI, and only to the parameters that the stack names", async () => {
  assert.equal(await allows(full, "sweeper", "ssm:PutParameter"), true);
  assert.equal(
    await allows(full, "sweeper", "ssm:PutParameter", { resource: arn("ssm", "parameter/amis/web") }),
    false,
  );
  assert.equal(await allows(full, "worker", "ssm:PutParameter"), false);
  assert.ok(!grantedActions(deploySam({}), "sweeper").includes("ssm:PutParameter"));
});

test("network interfaces are for Lambda to manage, not for the code", async () => {
  const resource = arn("ec2", "network-interface/eni-0aaaa1111bbbb2222");
  for (const name of FUNCTIONS) {
    assert.equal(await allows(full, name, "ec2:DeleteNetworkInterface", { resource, byLambda: true }), true);
    assert.equal(await allows(full, name, "ec2:DeleteNetworkInterface", { resource }), false);
    assert.equal(await allows(plain, name, "ec2:DeleteNetworkInterface", { resource, byLambda: true }), false);
  }
});

test("shadow mode can write only logs, and take messages off the events queue", async () => {
  const shadow = deploySam({ ...EVERY_OPTION, Shadow: "true", SubnetIds: "", SecurityGroupIds: "" });
  const writes = (actions: string[]): string[] => actions.filter((it) => !/:(Describe|Get|List|Query)/.test(it));
  const log = ["logs:CreateLogStream", "logs:PutLogEvents"];
  assert.deepEqual(writes(grantedActions(shadow, "sweeper")), log);
  for (const name of ["intake", "worker"] as const) {
    assert.deepEqual(writes(grantedActions(shadow, name)), [...log, "sqs:DeleteMessage", "sqs:ReceiveMessage"]);
    assert.equal(await allows(shadow, name, "sqs:DeleteMessage", { resource: arn("sqs", "EventsQueue") }), true);
    assert.equal(await allows(shadow, name, "sqs:DeleteMessage", { resource: arn("sqs", "WakeQueue") }), false);
  }
});
