// Restates what Terraform created as the CloudFormation resources that would create the same.
import assert from "node:assert/strict";
import { isObject, REGION, type Deployed, type Json, type JsonObject } from "./cloudformation";
import { CLUSTER } from "./sam";
import type { StateResource } from "./tofu";

const PREFIX = `offramp-${CLUSTER}`;

/** CloudFormation makes names up, and `deploy` writes each as its logical id. */
const NAMES: [string, string][] = [
  [`http://[0-9.:/]+${PREFIX}-(\\w+)`, "$1.Ref"],
  [`([0-9]{12}:|function:|rule/)${PREFIX}-`, "$1"],
  [`role/${PREFIX}-${REGION}-(\\w+)`, "role/$1Role"],
  [`${PREFIX}-${REGION}-(Drain|Sweep)`, "$1Role.Ref"],
  [`${PREFIX}-(Intake|Worker|Sweeper)\\b`, "$1.Ref"],
  [`${PREFIX}-((Events|Wake|Sweep)(Queue|DeadLetters))`, "$1.QueueName"],
  [`${PREFIX}\\.`, "offramp-0123456789ab-"],
  [`log-group:/offramp/${CLUSTER}`, "log-group:Logs"],
];

/** These change the user's groups, which the stacks leave to `offramp attach`. */
const FOR_GROUPS = ["aws_autoscaling_group_tag", "aws_autoscaling_lifecycle_hook"];

const parsed = (text: Json | undefined): Json => (text ? (JSON.parse(text as string) as Json) : null);
const blocks = (value: Json | undefined): JsonObject[] => (value ?? []) as JsonObject[];
const dimensions = (value: Json | undefined): Json =>
  Object.entries(value ?? {}).map(([Name, Value]) => ({ Name, Value: Value as string }));

/** The attributes under CloudFormation's names for them. */
function renamed(values: JsonObject | undefined, ...keys: string[]): JsonObject {
  const pascal = (key: string): string => key.replace(/(?:^|_)(.)/g, (_, letter: string) => letter.toUpperCase());
  return Object.fromEntries(keys.map((key) => [pascal(key), values?.[key] ?? null]));
}

/** Terraform's state has an empty value for each attribute that was not set. */
function withoutUnset(value: Json): Json {
  if (Array.isArray(value)) return value.map(withoutUnset);
  if (!isObject(value)) return value;
  const isSet = (item: Json): boolean =>
    item !== null && item !== "" && (typeof item !== "object" || Object.keys(item).length > 0);
  const entries = Object.entries(value).map(([key, item]) => [key, withoutUnset(item)] as const);
  return Object.fromEntries(entries.filter(([, item]) => isSet(item)));
}

export function asCloudFormation(state: StateResource[]): Deployed {
  const text = NAMES.reduce((all, [name, id]) => all.replace(new RegExp(name, "g"), id), JSON.stringify(state));
  const resources = JSON.parse(text) as StateResource[];
  const unused = new Set(resources.filter(({ type }) => !FOR_GROUPS.includes(type)));

  /** Terraform has a resource of its own for some properties. */
  function part(type: string, { index }: StateResource): JsonObject {
    const found = resources.find((it) => it.type === type && it.index === index);
    assert.ok(found, `there is no ${type} for ${index ?? "it"}`);
    unused.delete(found);
    return found.values;
  }

  function restate(
    resource: StateResource,
  ): [id: string, type: string, properties: Record<string, Json | undefined>] | undefined {
    const { values, index = "Sweep" } = resource;
    switch (resource.type) {
      case "aws_sqs_queue": {
        const isDeadLetters = resource.name === "dead_letters";
        return [
          `${index}${isDeadLetters ? "DeadLetters" : "Queue"}`,
          "SQS::Queue",
          {
            ...renamed(values, "sqs_managed_sse_enabled"),
            MaximumMessageSize: values.max_message_size,
            RedrivePolicy: parsed(values.redrive_policy),
            ...(isDeadLetters
              ? { MessageRetentionPeriod: values.message_retention_seconds }
              : { VisibilityTimeout: values.visibility_timeout_seconds }),
          },
        ];
      }
      case "aws_sqs_queue_policy":
        return [
          `${index}Policy`,
          "SQS::QueuePolicy",
          { Queues: values.queue_url, PolicyDocument: parsed(values.policy) },
        ];
      case "aws_sns_topic_subscription":
        return [
          "HookSubscription",
          "SNS::Subscription",
          renamed(values, "topic_arn", "region", "protocol", "endpoint"),
        ];
      case "aws_cloudwatch_event_rule": {
        const target = part("aws_cloudwatch_event_target", resource);
        const Targets = [
          {
            Id: target.target_id ?? null,
            ...renamed(target, "arn"),
            Input: parsed(target.input),
            DeadLetterConfig: renamed(blocks(target.dead_letter_config)[0], "arn"),
            RetryPolicy: renamed(
              blocks(target.retry_policy)[0],
              "maximum_event_age_in_seconds",
              "maximum_retry_attempts",
            ),
          },
        ];
        const named = resource.name === "sweep" ? [] : ["name"];
        const own = renamed(values, ...named, "description", "state", "schedule_expression");
        return [`${index}Rule`, "Events::Rule", { ...own, EventPattern: parsed(values.event_pattern), Targets }];
      }
      case "aws_lambda_permission": {
        const sweeper = resources.find((it) => it.values.arn && it.values.function_name === values.function_name);
        const own = renamed(values, "action", "principal", "source_arn");
        return [
          "SweepPermission",
          "Lambda::Permission",
          { ...own, FunctionName: (sweeper?.values.arn as string).replace(/:\$LATEST$/, "") },
        ];
      }
      case "aws_cloudwatch_log_group":
        return ["Logs", "Logs::LogGroup", { LogGroupName: values.name, ...renamed(values, "retention_in_days") }];
      case "aws_lambda_function": {
        const logsTo = blocks(values.logging_config)[0]?.log_group;
        return [
          `${index}`,
          "Lambda::Function",
          {
            ...renamed(values, "runtime", "handler", "architectures", "description", "role", "memory_size", "timeout"),
            ...renamed(part("aws_lambda_function_recursion_config", resource), "recursive_loop"),
            LoggingConfig: { LogGroup: logsTo === `/offramp/${CLUSTER}` ? "Logs.Ref" : null },
            VpcConfig: renamed(blocks(values.vpc_config)[0], "subnet_ids", "security_group_ids"),
            Environment: renamed(blocks(values.environment)[0], "variables"),
          },
        ];
      }
      case "aws_lambda_function_event_invoke_config":
        return [
          "SweeperInvokeConfig",
          "Lambda::EventInvokeConfig",
          renamed(values, "function_name", "qualifier", "maximum_event_age_in_seconds", "maximum_retry_attempts"),
        ];
      case "aws_lambda_event_source_mapping":
        return [
          `${index}Mapping`,
          "Lambda::EventSourceMapping",
          {
            ...renamed(values, "event_source_arn", "batch_size", "function_response_types"),
            FunctionName: (values.function_name as string).replace(/^arn:.*:(\w+)$/, "$1.Ref"),
            ScalingConfig: renamed(blocks(values.scaling_config)[0], "maximum_concurrency"),
          },
        ];
      case "aws_iam_role": {
        const { name, policy } = part("aws_iam_role_policy", resource);
        return [
          `${index}Role`,
          "IAM::Role",
          {
            ...renamed(values, "description", "permissions_boundary"),
            AssumeRolePolicyDocument: parsed(values.assume_role_policy),
            Policies: [{ PolicyName: name ?? null, PolicyDocument: parsed(policy) }],
          },
        ];
      }
      case "aws_iam_policy": {
        const Roles = part("aws_iam_role_policy_attachment", resource).role;
        return [
          "ExtraTagsPolicy",
          "IAM::ManagedPolicy",
          { ...renamed(values, "description"), Roles, PolicyDocument: parsed(values.policy) },
        ];
      }
      case "aws_eks_access_entry":
        return [
          `${index}Access`,
          "EKS::AccessEntry",
          renamed(values, "cluster_name", "principal_arn", "type", "kubernetes_groups"),
        ];
      case "aws_cloudwatch_metric_alarm":
        return [`${index}Alarm`, "CloudWatch::Alarm", alarm(values)];
      case "aws_cloudwatch_dashboard":
        return ["MetricsDashboard", "CloudWatch::Dashboard", renamed(values, "dashboard_name", "dashboard_body")];
      default:
        return undefined;
    }
  }

  const deployed: Deployed = {};
  for (const resource of resources) {
    const restated = restate(resource);
    if (!restated) continue;
    unused.delete(resource);
    const [id, type, properties] = restated;
    deployed[id] = {
      Type: `AWS::${type}`,
      Properties: withoutUnset(JSON.parse(JSON.stringify(properties)) as Json) as JsonObject,
    };
  }
  assert.deepEqual(
    [...unused].map(({ type }) => type),
    [],
    "the stacks have nothing like these",
  );
  return deployed;
}

function alarm(values: JsonObject): Record<string, Json | undefined> {
  const query = ({ metric, ...own }: JsonObject): JsonObject => {
    const [stat] = blocks(metric);
    const Metric = { ...renamed(stat, "namespace", "metric_name"), Dimensions: dimensions(stat?.dimensions) };
    return {
      ...renamed(own, "id", "expression", "return_data"),
      MetricStat: { Metric, ...renamed(stat, "period", "stat") },
    };
  };
  return {
    ...renamed(values, "alarm_name", "alarm_description", "alarm_actions", "namespace", "metric_name", "statistic"),
    ...renamed(values, "evaluation_periods", "comparison_operator", "threshold", "treat_missing_data"),
    OKActions: values.ok_actions,
    Dimensions: dimensions(values.dimensions),
    Period: values.period === 0 ? null : values.period,
    Metrics: blocks(values.metric_query).map(query),
  };
}
