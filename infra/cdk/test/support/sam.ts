import { readFileSync } from "node:fs";
import { isMap, isScalar, isSeq, parseDocument } from "yaml";
import { arn, deploy, isObject, type Deployed, type Json, type JsonObject, type Template } from "./cloudformation";
import { SAM_TEMPLATE } from "./paths";

export const CLUSTER = "demo";

/** A value other than the default for each optional parameter, except those that take permissions away. */
export const EVERY_OPTION = {
  Architecture: "arm64",
  ExtraTags: "aws-node-termination-handler/managed,team=core",
  ImageParameters: "/amis/*",
  SharedImageParameterArn: "arn:aws:ssm:eu-west-1:444455556666:parameter/amis/production",
  PromoteParameters: "/amis/production/*",
  NodeRoleArns: "arn:aws:iam::111122223333:role/workers,arn:aws:iam::111122223333:role/nodes/batch",
  NodeGroupUpdates: "true",
  PrometheusWorkspaceArns: "arn:aws:aps:us-east-2:444455556666:workspace/ws-0a1b",
  WorkerConcurrency: "4",
  SweeperMemory: "2048",
  Hooks: "offramp-terminate,drain",
  HookTopicArn: arn("sns", "hooks"),
  SubnetIds: "subnet-0aaaa1111bbbb2222,subnet-0cccc3333dddd4444",
  SecurityGroupIds: "sg-0aaaa1111bbbb2222",
  NotifyTopicArn: arn("sns", "notify"),
  WebhookUrlFrom: arn("ssm", "parameter/offramp/webhook"),
  WebhookFormat: "template",
  WebhookTemplate: '{"text": "a node leaves"}',
  WebhookMessages: "important",
  DocsUrl: "https://git.example/offramp/docs",
  AlarmTopicArn: arn("sns", "alarms"),
  Dashboard: "true",
  LogLevel: "debug",
  LogRetentionDays: "7",
  PermissionsBoundaryArn: "arn:aws:iam::111122223333:policy/boundary",
};
export const WEBHOOK_SECRET = arn("secretsmanager", "secret:webhook-AbCdEf");

export const samTemplate = load(SAM_TEMPLATE);

export function deploySam(parameters: Record<string, string> = {}, partition?: string): Deployed {
  return deploy(samTemplate, { ClusterName: CLUSTER, ...parameters }, partition);
}

/** Our functions use no SAM shorthand but Globals, so that is all of the transform that applies. */
export function load(path: string): Template {
  const { Globals, ...template } = toJson(
    parseDocument(readFileSync(path, "utf8"), { logLevel: "silent" }).contents,
  ) as unknown as Template & { Globals: { Function: JsonObject } };
  for (const resource of Object.values(template.Resources)) {
    if (resource.Type !== "AWS::Serverless::Function") continue;
    resource.Type = "AWS::Lambda::Function";
    resource.Properties = merge(Globals.Function, resource.Properties);
  }
  return template;
}

function merge(base: JsonObject, over: JsonObject): JsonObject {
  const merged = { ...base };
  for (const [key, value] of Object.entries(over)) {
    const under = base[key];
    merged[key] = isObject(under) && isObject(value) ? merge(under, value) : value;
  }
  return merged;
}

/** Spells out short forms such as `!Ref X`. */
function toJson(node: unknown): Json {
  let value: Json;
  if (isMap(node)) {
    value = Object.fromEntries(node.items.map(({ key, value }) => [toJson(key) as string, toJson(value)]));
  } else if (isSeq(node)) {
    value = node.items.map(toJson);
  } else if (isScalar(node)) {
    value = node.value as Json;
  } else {
    throw new Error("CloudFormation takes only maps, sequences and scalars");
  }
  const name = node.tag?.slice(1);
  if (name === undefined) return value;
  if (name === "Ref" || name === "Condition") return { [name]: value };
  return { [`Fn::${name}`]: name === "GetAtt" ? (value as string).split(".") : value };
}
