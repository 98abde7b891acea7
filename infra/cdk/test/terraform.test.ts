// The Terraform module as released, applied by OpenTofu to moto.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test, type TestContext } from "node:test";
import { promisify } from "node:util";
import { properties, REGION, type Deployed, type JsonObject } from "./support/cloudformation";
import { assertSame } from "./support/equality";
import { withMissingCalls } from "./support/missing-calls";
import { Moto, type BusEvent } from "./support/moto";
import { offlineEnvironment } from "./support/offline";
import { madeUpZips, ROOT, scratchDirectory } from "./support/paths";
import { unpackRelease } from "./support/release";
import { CLUSTER, deploySam, EVERY_OPTION, WEBHOOK_SECRET } from "./support/sam";
import { asCloudFormation } from "./support/terraform-state";
import { Tofu, type StateResource } from "./support/tofu";

/** A group of the user's, whose own resource carries the tag as docs/terraform.md says. */
const GROUP = {
  aws_launch_template: { workers: { image_id: "ami-12c6146b", instance_type: "m5.large" } },
  aws_autoscaling_group: {
    workers: {
      name: "workers",
      min_size: 0,
      max_size: 3,
      availability_zones: [`${REGION}a`],
      launch_template: { id: "${aws_launch_template.workers.id}" },
      tag: [
        { key: `kubernetes.io/cluster/${CLUSTER}`, value: "owned", propagate_at_launch: true },
        { key: "offramp/managed", value: CLUSTER, propagate_at_launch: true },
      ],
    },
  },
};

const EVERY_VARIABLE = {
  architecture: EVERY_OPTION.Architecture,
  extra_tags: EVERY_OPTION.ExtraTags.split(","),
  image_parameters: EVERY_OPTION.ImageParameters,
  shared_image_parameter_arn: EVERY_OPTION.SharedImageParameterArn,
  promote_parameters: EVERY_OPTION.PromoteParameters,
  node_role_arns: EVERY_OPTION.NodeRoleArns.split(","),
  node_group_updates: true,
  prometheus_workspace_arns: EVERY_OPTION.PrometheusWorkspaceArns.split(","),
  worker_concurrency: Number(EVERY_OPTION.WorkerConcurrency),
  sweeper_memory: Number(EVERY_OPTION.SweeperMemory),
  hooks: EVERY_OPTION.Hooks.split(","),
  hook_topic_arns: ["${aws_sns_topic.hooks.arn}"],
  network: { subnet_ids: ["${aws_default_subnet.this.id}"], security_group_ids: ["${aws_security_group.this.id}"] },
  notify_topic_arn: EVERY_OPTION.NotifyTopicArn,
  webhook: { url_from: EVERY_OPTION.WebhookUrlFrom, template: EVERY_OPTION.WebhookTemplate, messages: "important" },
  docs_url: EVERY_OPTION.DocsUrl,
  alarm_topic_arn: EVERY_OPTION.AlarmTopicArn,
  dashboard: true,
  log_level: EVERY_OPTION.LogLevel,
  log_retention_days: Number(EVERY_OPTION.LogRetentionDays),
  permissions_boundary_arn: EVERY_OPTION.PermissionsBoundaryArn,
};

/** moto refuses a subscription or a function whose topic or network does not exist. */
const TOPIC_AND_NETWORK = {
  aws_sns_topic: { hooks: { name: "hooks" } },
  aws_default_subnet: { this: { availability_zone: `${REGION}a` } },
  aws_security_group: { this: { name: "functions" } },
};

async function releasedModule(architecture: string): Promise<string> {
  return join(await unpackRelease(architecture, "offramp-terraform"), `offramp-terraform-${architecture}`);
}

interface Applied {
  moto: Moto;
  endpoint: string;
  tofu: Tofu;
  created: Deployed;
}

async function apply(context: TestContext, variables: JsonObject, resource: JsonObject): Promise<Applied> {
  const moto = await Moto.start();
  context.after(moto.stop);
  const endpoint = await withMissingCalls(moto.endpoint);
  const tofu = new Tofu(scratchDirectory(), endpoint);
  const source = await releasedModule((variables.architecture ?? "x86_64") as string);
  const root = {
    provider: { aws: { region: REGION, skip_metadata_api_check: true, max_retries: 1 } },
    module: { offramp: { source, cluster_name: CLUSTER, ...variables } },
    resource,
  };
  writeFileSync(join(tofu.directory, "main.tf.json"), JSON.stringify(root));
  await tofu.run("init");
  // The provider waits out SQS's propagation for each queue and policy.
  await tofu.run("apply", "-auto-approve", "-parallelism=40");
  return { moto, endpoint, tofu, created: asCloudFormation(await tofu.resources()) };
}

const ADMIN_CIDR = "203.0.113.0/24";

/** No registry is asked, so a stand-in takes the place of the EKS module. */
async function planExample(context: TestContext): Promise<StateResource[]> {
  const moto = await Moto.start();
  context.after(moto.stop);
  const tofu = new Tofu(join(await releasedModule("x86_64"), "examples/eks"), moto.endpoint);
  cpSync(join(ROOT, "infra/cdk/test/support/eks-module"), join(tofu.directory, "eks"), { recursive: true });
  const main = join(tofu.directory, "main.tf");
  const published = /"terraform-aws-modules\/eks\/aws"\s+version = "~> 21\.\d+"/;
  writeFileSync(main, readFileSync(main, "utf8").replace(published, '"./eks"'));
  const variables = { vpc_id: "vpc-0aaa", subnet_ids: ["subnet-0aaa", "subnet-0bbb"], admin_cidrs: [ADMIN_CIDR] };
  writeFileSync(join(tofu.directory, "terraform.tfvars.json"), JSON.stringify(variables));
  await tofu.run("init");
  await tofu.run("plan", "-out=plan");
  return tofu.resources("plan");
}

function assertEqualsSam(created: Deployed, parameters: Record<string, string>): void {
  const network = properties(created, "Intake").VpcConfig as Record<string, string[]> | undefined;
  const ids = Object.fromEntries(Object.entries(network ?? {}).map(([key, list]) => [key, list.join()]));
  assertSame(created, deploySam({ ...parameters, ...ids }));
}

async function doctor(endpoint: string): Promise<{ name: string; status: string }[]> {
  const env = { ...(await offlineEnvironment()), AWS_ENDPOINT_URL: endpoint };
  const args = ["doctor", "--cluster", CLUSTER, "-o", "json"];
  // It fails, since there is no cluster and moto runs no function.
  const { stdout } = await promisify(execFile)(join(ROOT, "target/debug/offramp"), args, { env }).catch(
    (error: unknown) => error as { stdout: string },
  );
  return (JSON.parse(stdout) as { checks: { name: string; status: string }[] }).checks;
}

describe("the Terraform module", { concurrency: true }, () => {
  test("is valid and passes its own tests", async () => {
    const tofu = new Tofu(await releasedModule("x86_64"));
    await tofu.run("init");
    assert.match(await tofu.run("validate"), /The configuration is valid/);
    const output = await tofu.run("test", `-var=package_directory=${madeUpZips()}`);
    assert.match(output, /Success! [1-9]\d* passed, 0 failed/);
  });

  test("has an example whose nodes join, whose cluster can be reached, and whose group waits for a Roll", async (context) => {
    const planned = await planExample(context);
    const all = (type: string): JsonObject[] => planned.filter((it) => it.type === type).map((it) => it.values);

    const addons = planned.filter(({ type }) => type === "aws_eks_addon");
    assert.deepEqual(addons.map(({ name, index }) => `${name} ${index ?? ""}`).sort(), [
      "before_compute vpc-cni",
      "this coredns",
      "this kube-proxy",
    ]);
    const [endpoint] = all("aws_eks_cluster")[0]?.vpc_config as JsonObject[];
    assert.equal(endpoint?.endpoint_public_access, true);
    assert.deepEqual(endpoint.public_access_cidrs, [ADMIN_CIDR]);

    const [workers] = all("aws_autoscaling_group");
    assert.deepEqual(workers?.instance_refresh, []);
    // `offramp attach` makes the tag propagate, so anything else would be undone and planned again.
    const tags = [workers, ...all("aws_autoscaling_group_tag")].flatMap(({ tag }) => tag as JsonObject[]);
    assert.deepEqual(
      tags.filter(({ key }) => key === "offramp/managed"),
      Array(3).fill({ key: "offramp/managed", value: CLUSTER, propagate_at_launch: true }),
    );
  });

  test("equals the stack by default, delivers an event, leaves no change and is found by doctor", async (context) => {
    const groups = { workers: { name: "${aws_autoscaling_group.workers.name}", launch_hook: true } };
    const { moto, endpoint, tofu, created } = await apply(context, { groups }, GROUP);

    const passed = (await doctor(endpoint)).filter(({ status }) => status === "passed").map(({ name }) => name);
    for (const check of ["functions", "recursion", "queues", "rules", "tags", "hooks"])
      assert.ok(passed.includes(check), check);
    assert.match(await tofu.run("plan", "-detailed-exitcode"), /No changes/);
    assertEqualsSam(created, {});

    // moto sends every event to a rule that has a schedule and no pattern.
    for (const Rule of [`offramp-${CLUSTER}.CanaryRule`, `offramp-${CLUSTER}-SweepRule`]) {
      await moto.call("events", "RemoveTargets", { Rule, Ids: ["Target0"] });
    }
    const event = JSON.parse(readFileSync(join(ROOT, "events/spot-interruption.json"), "utf8")) as BusEvent;
    const { QueueUrl } = await moto.call("sqs", "GetQueueUrl", { QueueName: `offramp-${CLUSTER}-EventsQueue` });
    assert.deepEqual(await moto.delivered(event, QueueUrl as string), [event.detail]);

    // Destroying runs against these edges, so a hook goes before anything that answers it.
    const state = JSON.parse(readFileSync(join(tofu.directory, "terraform.tfstate"), "utf8")) as {
      resources: { type: string; instances: { dependencies: string[] }[] }[];
    };
    const needs = state.resources.find(({ type }) => type === "aws_autoscaling_lifecycle_hook")?.instances[0]
      ?.dependencies;
    for (const type of [
      "autoscaling_group_tag",
      "lambda_event_source_mapping",
      "iam_role_policy",
      "eks_access_entry",
      "cloudwatch_event_target",
      "sqs_queue_policy",
    ]) {
      assert.ok(
        needs?.some((address) => address.includes(`.aws_${type}.`)),
        `a hook would outlast the ${type}`,
      );
    }
  });

  test("equals the stack with every option", async (context) => {
    const { created } = await apply(context, EVERY_VARIABLE, TOPIC_AND_NETWORK);
    assertEqualsSam(created, EVERY_OPTION);
  });

  test("equals the stack in shadow mode", async (context) => {
    const variables = { ...EVERY_VARIABLE, shadow: true, webhook: { url_from: WEBHOOK_SECRET, format: "slack" } };
    const webhook = {
      WebhookUrlFrom: WEBHOOK_SECRET,
      WebhookFormat: "slack",
      WebhookTemplate: "",
      WebhookMessages: "",
    };
    // This keeps the module's data sources unknown until the apply.
    const waiting = { depends_on: ["aws_sns_topic.hooks"] };
    const { created } = await apply(context, { ...variables, ...waiting }, TOPIC_AND_NETWORK);
    assertEqualsSam(created, { ...EVERY_OPTION, ...webhook, Shadow: "true" });
  });
});
