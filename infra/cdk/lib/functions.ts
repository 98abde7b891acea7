import { existsSync } from "node:fs";
import { join } from "node:path";
import { Aws, CfnCondition, Duration, Fn } from "aws-cdk-lib";
import type * as iam from "aws-cdk-lib/aws-iam";
import * as lambda from "aws-cdk-lib/aws-lambda";
import type * as logs from "aws-cdk-lib/aws-logs";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";
import { DEFAULT_HOOKS } from "./names";
import type { OfframpProps } from "./props";
import { fill, named, STACK, type FunctionSpec, type Values } from "./stack";

interface Inputs {
  readonly props: OfframpProps;
  readonly values: Values;
  readonly queues: Record<string, sqs.IQueue>;
  readonly roles: Record<string, iam.IRole>;
  readonly logGroup: logs.ILogGroup;
}

/** Adds each function with the mapping from its queue, and returns the functions by name. */
export function addFunctions(scope: Construct, inputs: Inputs): Record<string, lambda.Function> {
  const functions: Record<string, lambda.Function> = {};
  for (const [name, spec] of Object.entries(fill(STACK.functions, inputs.values))) {
    functions[name] = addFunction(scope, name, spec, inputs);
    if (inputs.props.shadow && name !== "Intake") continue;
    // There is no batching window, because on a quiet queue any window can add 20 s.
    new lambda.EventSourceMapping(scope, `${name}Mapping`, {
      target: functions[name],
      eventSourceArn: named(inputs.queues, `${spec.queue}Queue`).queueArn,
      batchSize: STACK.messages.batchSize,
      maxConcurrency: spec.concurrency,
      reportBatchItemFailures: true,
    });
  }
  allowRecursion(scope, Object.values(functions));
  return functions;
}

function addFunction(scope: Construct, id: string, spec: FunctionSpec, inputs: Inputs): lambda.Function {
  const { props, queues, roles, logGroup } = inputs;
  const name = id.toLowerCase();
  const architecture = props.architecture ?? lambda.Architecture.X86_64;
  const settings: Record<string, string | boolean | undefined> = {
    OFFRAMP_FUNCTION: name,
    OFFRAMP_CLUSTER: props.clusterName,
    OFFRAMP_WAKE_QUEUE_URL: named(queues, "WakeQueue").queueUrl,
    OFFRAMP_SWEEP_QUEUE_URL: named(queues, "SweepQueue").queueUrl,
    OFFRAMP_EXTRA_TAGS: props.extraTags?.join(","),
    OFFRAMP_HOOKS: (props.hooks ?? DEFAULT_HOOKS).join(","),
    OFFRAMP_SHADOW: String(props.shadow ?? false),
    OFFRAMP_LOG_LEVEL: props.logLevel ?? "info",
    ...spec.environment,
  };
  return new lambda.Function(scope, id, {
    description: spec.description,
    role: named(roles, spec.role),
    memorySize: spec.memoryMb,
    timeout: Duration.seconds(spec.timeoutSeconds),
    environment: Object.fromEntries(
      Object.entries(settings).flatMap(([key, value = ""]) => (value === "" ? [] : [[key, String(value)]])),
    ),
    code: lambda.Code.fromAsset(findZip(name, architecture, props.packageDirectory)),
    runtime: lambda.Runtime.PROVIDED_AL2023,
    handler: "bootstrap",
    architecture,
    logGroup,
    vpc: props.network?.vpc,
    vpcSubnets: props.network?.subnets,
    securityGroups: props.network?.securityGroups.slice(),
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
