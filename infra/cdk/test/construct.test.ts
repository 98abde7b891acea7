import assert from "node:assert/strict";
import { test } from "node:test";
import { App, CfnParameter, PermissionsBoundary, Stack, Stage } from "aws-cdk-lib";
import { Template as Assertions } from "aws-cdk-lib/assertions";
import * as autoscaling from "aws-cdk-lib/aws-autoscaling";
import * as ec2 from "aws-cdk-lib/aws-ec2";
import * as iam from "aws-cdk-lib/aws-iam";
import * as lambda from "aws-cdk-lib/aws-lambda";
import * as logs from "aws-cdk-lib/aws-logs";
import * as secretsmanager from "aws-cdk-lib/aws-secretsmanager";
import * as sns from "aws-cdk-lib/aws-sns";
import { SqsSubscription } from "aws-cdk-lib/aws-sns-subscriptions";
import * as ssm from "aws-cdk-lib/aws-ssm";
import { AwsSolutionsChecks } from "cdk-nag";
import { Offramp, type OfframpProps } from "../lib";
import { deploy, type Deployed, type Template } from "./support/cloudformation";
import { assertSame } from "./support/equality";
import { allows } from "./support/iam";
import { madeUpZips, scratchDirectory } from "./support/paths";
import { CLUSTER, deploySam, EVERY_OPTION, samTemplate, WEBHOOK_SECRET } from "./support/sam";

const packageDirectory = madeUpZips();

function newStack(permissionsBoundary?: PermissionsBoundary): Stack {
  return new Stack(new App({ outdir: scratchDirectory() }), "Test", { permissionsBoundary });
}

function addOfframp(stack: Stack, props: Partial<OfframpProps> = {}): Offramp {
  return new Offramp(stack, "Offramp", { clusterName: CLUSTER, packageDirectory, ...props });
}

function importVpc(stack: Stack): ec2.IVpc {
  return ec2.Vpc.fromVpcAttributes(stack, "Vpc", {
    vpcId: "vpc-0aaaa1111bbbb2222",
    availabilityZones: ["eu-west-1a", "eu-west-1b"],
    privateSubnetIds: EVERY_OPTION.SubnetIds.split(","),
    privateSubnetRouteTableIds: ["rtb-1", "rtb-2"],
  });
}

function withEveryOption(overrides: (stack: Stack) => Partial<OfframpProps> = () => ({})): Stack {
  const stack = newStack(PermissionsBoundary.fromArn(EVERY_OPTION.PermissionsBoundaryArn));
  const offramp = addOfframp(stack, {
    // A token, as when the same app defines the cluster.
    clusterName: new CfnParameter(stack, "Cluster", { default: CLUSTER }).valueAsString,
    architecture: lambda.Architecture.ARM_64,
    extraTags: EVERY_OPTION.ExtraTags.split(","),
    imageParameters: EVERY_OPTION.ImageParameters,
    sharedImageParameterArn: EVERY_OPTION.SharedImageParameterArn,
    promoteParameters: EVERY_OPTION.PromoteParameters,
    nodeRoles: EVERY_OPTION.NodeRoleArns.split(",").map((arn, at) => iam.Role.fromRoleArn(stack, `Node${at}`, arn)),
    nodeGroupUpdates: true,
    prometheusWorkspaceArns: EVERY_OPTION.PrometheusWorkspaceArns.split(","),
    workerConcurrency: Number(EVERY_OPTION.WorkerConcurrency),
    sweeperMemory: Number(EVERY_OPTION.SweeperMemory),
    hooks: EVERY_OPTION.Hooks.split(","),
    network: {
      vpc: importVpc(stack),
      securityGroups: [ec2.SecurityGroup.fromSecurityGroupId(stack, "Group", EVERY_OPTION.SecurityGroupIds)],
    },
    notifyTopic: sns.Topic.fromTopicArn(stack, "Notify", EVERY_OPTION.NotifyTopicArn),
    webhook: {
      urlFrom: ssm.StringParameter.fromSecureStringParameterAttributes(stack, "Url", {
        parameterName: "/offramp/webhook",
      }),
      template: EVERY_OPTION.WebhookTemplate,
      messages: "important",
    },
    docsUrl: EVERY_OPTION.DocsUrl,
    alarmTopic: sns.Topic.fromTopicArn(stack, "Alarms", EVERY_OPTION.AlarmTopicArn),
    dashboard: true,
    logLevel: "debug",
    logRetention: logs.RetentionDays.ONE_WEEK,
    ...overrides(stack),
  });
  const hookTopic = sns.Topic.fromTopicArn(stack, "Hooks", EVERY_OPTION.HookTopicArn);
  hookTopic.addSubscription(new SqsSubscription(offramp.eventsQueue));
  return stack;
}

/** The construct's ids are the SAM template's, inside a prefix and a hash. */
function deployCdk(stack: Stack, partition?: string): Deployed {
  const template = Assertions.fromStack(stack).toJSON() as Template;
  // The only rule is CDK's own, about its bootstrap stack.
  return deploy({ ...template, Rules: {} }, {}, partition, (logicalId) =>
    logicalId.replace(/^Offramp|[0-9A-F]{8}$/g, "").replace(/^EventsQueueTestHooks.*/, "HookSubscription"),
  );
}

function assertSameResources(stack: Stack, parameters: Record<string, string>): void {
  assertSame(deployCdk(stack), deploySam(parameters));
}

test("by default the construct creates what the SAM template does", () => {
  const stack = newStack();
  addOfframp(stack);
  assertSameResources(stack, {});
});

test("in GovCloud the construct creates what the SAM template does", () => {
  const stack = newStack();
  addOfframp(stack);
  assertSame(deployCdk(stack, "aws-us-gov"), deploySam({}, "aws-us-gov"));
});

test("with every option the construct creates what the SAM template does, and cdk-nag finds nothing", () => {
  const stack = withEveryOption();
  assertSameResources(stack, EVERY_OPTION);
  const findings = (): string[] => new AwsSolutionsChecks().validateScope(stack).violations.map((v) => v.ruleName);
  assert.deepEqual(findings(), []);

  new sns.Topic(stack, "Careless");
  assert.notDeepEqual(findings(), [], "cdk-nag is not looking");
});

test("in shadow mode the construct creates what the SAM template does", () => {
  const stack = withEveryOption((scope) => ({
    shadow: true,
    webhook: { urlFrom: secretsmanager.Secret.fromSecretCompleteArn(scope, "Secret", WEBHOOK_SECRET), format: "slack" },
  }));
  const webhook = { WebhookUrlFrom: WEBHOOK_SECRET, WebhookFormat: "slack", WebhookTemplate: "", WebhookMessages: "" };
  assertSameResources(stack, { ...EVERY_OPTION, ...webhook, Shadow: "true" });
});

test("without zonal launches the construct creates what the SAM template does", () => {
  assertSameResources(
    withEveryOption(() => ({ zonalLaunch: false })),
    { ...EVERY_OPTION, ZonalLaunch: "false" },
  );
});

test("no rule comes before the policies that let it deliver", () => {
  const stack = newStack();
  addOfframp(stack);
  for (const { Resources } of [Assertions.fromStack(stack).toJSON() as Template, samTemplate]) {
    const rules = Object.entries(Resources).filter(
      ([id, { Type }]) => Type === "AWS::Events::Rule" && !id.includes("Sweep"),
    );
    assert.equal(rules.length, 5);
    for (const [id, { DependsOn }] of rules) {
      for (const policy of [/EventsQueuePolicy/, /EventsDeadLettersPolicy/])
        assert.match(String(DependsOn), policy, id);
    }
  }
});

test("a secret imported by name can be read", async () => {
  const stack = newStack();
  addOfframp(stack, { webhook: { urlFrom: secretsmanager.Secret.fromSecretNameV2(stack, "Secret", "webhook") } });
  assert.equal(await allows(deployCdk(stack), "sweeper", "secretsmanager:GetSecretValue"), true);
});

/** In a stack of its own, as node groups usually are. */
function newGroup(offramp: Offramp): autoscaling.AutoScalingGroup {
  const stack = new Stack(Stage.of(offramp), "Nodes");
  return new autoscaling.AutoScalingGroup(stack, "Workers", {
    vpc: importVpc(stack),
    launchTemplate: ec2.LaunchTemplate.fromLaunchTemplateAttributes(stack, "Launch", { launchTemplateId: "lt-1" }),
  });
}

test("attach tags the group and its instances, and adds hooks that time out harmlessly", () => {
  const cases = [
    { props: {}, launchHook: false, hooks: { "offramp-terminate": "TERMINATING" } },
    { props: {}, launchHook: true, hooks: { "offramp-terminate": "TERMINATING", "offramp-launch": "LAUNCHING" } },
    { props: { shadow: true }, launchHook: true, hooks: {} },
  ];
  for (const { props, launchHook, hooks } of cases) {
    const offramp = addOfframp(newStack(), props);
    const group = newGroup(offramp);
    offramp.attach(group, { launchHook });

    const nodes = Assertions.fromStack(Stack.of(group));
    nodes.hasResourceProperties("AWS::AutoScaling::AutoScalingGroup", {
      Tags: [{ Key: "offramp/managed", Value: CLUSTER, PropagateAtLaunch: true }],
    });
    nodes.resourceCountIs("AWS::AutoScaling::LifecycleHook", Object.keys(hooks).length);
    for (const [name, transition] of Object.entries(hooks)) {
      nodes.hasResourceProperties("AWS::AutoScaling::LifecycleHook", {
        LifecycleHookName: name,
        LifecycleTransition: `autoscaling:EC2_INSTANCE_${transition}`,
        HeartbeatTimeout: 300,
        DefaultResult: "CONTINUE",
      });
    }
  }
});

test("attach refuses a hook that nothing would answer", () => {
  const offramp = addOfframp(newStack(), { hooks: ["drain"] });
  assert.throws(() => {
    offramp.attach(newGroup(offramp));
  }, /offramp-terminate.*hooks prop/);
});

test("props that cannot work are refused, with the fix", () => {
  const urlFrom = secretsmanager.Secret.fromSecretCompleteArn(newStack(), "Secret", WEBHOOK_SECRET);
  const refusals: [Partial<OfframpProps>, RegExp][] = [
    [{ clusterName: "" }, /clusterName must be/],
    [{ hooks: [] }, /hooks must list/],
    [{ hooks: ["one,two"] }, /hooks must list/],
    [{ extraTags: ["=value"] }, /extraTags must list/],
    [{ workerConcurrency: 1 }, /workerConcurrency must be/],
    [{ workerConcurrency: 2.5 }, /workerConcurrency must be/],
    [{ sweeperMemory: 2 }, /sweeperMemory must be/],
    [{ sweeperMemory: 10241 }, /sweeperMemory must be/],
    [{ prometheusWorkspaceArns: ["ws-0a1b"] }, /prometheusWorkspaceArns must list/],
    [{ network: { vpc: importVpc(newStack()), securityGroups: [] } }, /cluster's own security group/],
    [{ webhook: { urlFrom, format: "template" } }, /both or neither/],
    [{ webhook: { urlFrom, format: "slack", template: "{}" } }, /both or neither/],
    [{ packageDirectory: scratchDirectory() }, /offramp-intake.bootstrap.zip is missing. Run "make package"/],
  ];
  for (const [props, message] of refusals) assert.throws(() => addOfframp(newStack(), props), message);
});
