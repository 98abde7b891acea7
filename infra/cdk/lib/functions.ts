import { existsSync } from "node:fs";
import { join } from "node:path";
import { Aws, CfnCondition, Duration, Fn } from "aws-cdk-lib";
import type * as iam from "aws-cdk-lib/aws-iam";
import * as lambda from "aws-cdk-lib/aws-lambda";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";
import { DEFAULT_HOOKS } from "./names";
import type { OfframpProps } from "./props";
import { addDrainRole, addSweepRole, type RoleInputs } from "./roles";

export interface Functions {
  readonly intake: lambda.Function;
  readonly worker: lambda.Function;
  readonly sweeper: lambda.Function;
}

interface Spec {
  readonly description: string;
  readonly role: iam.IRole;
  readonly memorySize: number;
  readonly timeout: Duration;
  readonly environment?: Settings;
}

type Settings = Record<string, string | undefined>;

export function addFunctions(scope: Construct, inputs: RoleInputs): Functions {
  const drainRole = addDrainRole(scope, inputs);
  const intake = addFunction(scope, "Intake", inputs, {
    description: "Offramp intake, which stores notices and starts drains",
    role: drainRole,
    memorySize: 512,
    timeout: Duration.seconds(20),
  });
  const worker = addFunction(scope, "Worker", inputs, {
    description: "Offramp worker, which carries each retirement to its end",
    role: drainRole,
    memorySize: 512,
    timeout: Duration.seconds(60),
  });
  const sweeper = addFunction(scope, "Sweeper", inputs, {
    description: "Offramp sweeper, which looks over the fleet each minute",
    role: addSweepRole(scope, inputs),
    // For the processor time that comes with it: a sweep may parse every pod of the cluster.
    memorySize: 1024,
    timeout: Duration.seconds(55),
    environment: notificationSettings(inputs),
  });
  allowRecursion(scope, [intake, worker, sweeper]);
  addMapping(scope, "IntakeMapping", inputs.eventsQueue, intake);
  if (!inputs.shadow) {
    addMapping(scope, "WorkerMapping", inputs.wakeQueue, worker, inputs.workerConcurrency);
    // Admissions take turns, so more at once would only wait.
    addMapping(scope, "SweeperMapping", inputs.sweepQueue, sweeper, 2);
  }
  return { intake, worker, sweeper };
}

function addFunction(scope: Construct, id: string, inputs: RoleInputs, spec: Spec): lambda.Function {
  const name = id.toLowerCase();
  const architecture = inputs.architecture ?? lambda.Architecture.X86_64;
  const settings: Settings = {
    OFFRAMP_FUNCTION: name,
    OFFRAMP_CLUSTER: inputs.clusterName,
    OFFRAMP_WAKE_QUEUE_URL: inputs.wakeQueue.queueUrl,
    OFFRAMP_SWEEP_QUEUE_URL: inputs.sweepQueue.queueUrl,
    OFFRAMP_EXTRA_TAGS: inputs.extraTags?.join(","),
    OFFRAMP_HOOKS: (inputs.hooks ?? DEFAULT_HOOKS).join(","),
    OFFRAMP_SHADOW: String(inputs.shadow ?? false),
    OFFRAMP_LOG_LEVEL: inputs.logLevel ?? "info",
    ...spec.environment,
  };
  return new lambda.Function(scope, id, {
    ...spec,
    environment: Object.fromEntries(Object.entries(settings).flatMap(([key, value]) => (value ? [[key, value]] : []))),
    code: lambda.Code.fromAsset(findZip(name, architecture, inputs.packageDirectory)),
    runtime: lambda.Runtime.PROVIDED_AL2023,
    handler: "bootstrap",
    architecture,
    logGroup: inputs.logGroup,
    vpc: inputs.network?.vpc,
    vpcSubnets: inputs.network?.subnets,
    securityGroups: inputs.network?.securityGroups.slice(),
  });
}

/**
 * A long drain is a chain of wake-ups, which Lambda would otherwise cut at about 16.
 * Other partitions have neither the limit nor the setting.
 */
function allowRecursion(scope: Construct, functions: lambda.Function[]): void {
  const detects = new CfnCondition(scope, "DetectsRecursion", { expression: Fn.conditionEquals(Aws.PARTITION, "aws") });
  const setting = Fn.conditionIf(detects.logicalId, lambda.RecursiveLoop.ALLOW, Aws.NO_VALUE).toString();
  for (const { node } of functions) (node.defaultChild as lambda.CfnFunction).recursiveLoop = setting;
}

function notificationSettings({ notifyTopic, webhook }: OfframpProps): Settings {
  const urlFrom = webhook?.urlFrom;
  return {
    OFFRAMP_NOTIFY_TOPIC_ARN: notifyTopic?.topicArn,
    OFFRAMP_WEBHOOK_URL_FROM: urlFrom && ("parameterArn" in urlFrom ? urlFrom.parameterArn : urlFrom.secretArn),
    OFFRAMP_WEBHOOK_FORMAT: webhook?.format ?? (webhook?.template ? "template" : "json"),
    OFFRAMP_WEBHOOK_TEMPLATE: webhook?.template,
  };
}

/** No batching window: on a quiet queue any window can add 20 s. */
function addMapping(
  scope: Construct,
  id: string,
  queue: sqs.IQueue,
  target: lambda.IFunction,
  maxConcurrency?: number,
): void {
  new lambda.EventSourceMapping(scope, id, {
    target,
    eventSourceArn: queue.queueArn,
    batchSize: 10,
    maxConcurrency,
    reportBatchItemFailures: true,
  });
}

function findZip(name: string, architecture: lambda.Architecture, directory: string | undefined): string {
  const packageRoot = join(__dirname, "../..");
  const released = join(packageRoot, "lambda", architecture.name);
  const directories = directory ? [directory] : [released, join(packageRoot, "../../target/lambda")];
  const candidates = directories.map((place) => join(place, `offramp-${name}`, "bootstrap.zip"));
  const zip = candidates.find(existsSync);
  if (zip === undefined) {
    throw new Error(
      `${candidates.join(" or ")} is missing. Run "make package", or point packageDirectory at an unpacked release`,
    );
  }
  return zip;
}
