// Returns the SAM template's generated resources, with placeholders and notes still in them.
import {
  solePlaceholder,
  type AlarmSpec,
  type FunctionSpec,
  type PolicySpec,
  type RuleSpec,
  type StackSpec,
} from "../lib/stack";
import { KUBERNETES_GROUP } from "../lib/names";

/** Returns the name of the condition under which all the terms of a `when` hold. */
export type ConditionFor = (when: string[]) => string;

type Resources = Record<string, object>;

const VERSION = "2012-10-17";
const RULE_ARN = "arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/";

const onlyIf = (condition: string, value: unknown): object => ({ "Fn::If": [condition, value, "${AWS::NoValue}"] });

/** Returns the text with `${Id}` as the end of the stack's id, which keeps two stacks' rules apart. */
function withStackId(text: string): object {
  const field = (at: number, separator: string, of: unknown): object => ({
    "Fn::Select": [at, { "Fn::Split": [separator, of] }],
  });
  return { "Fn::Sub": [text, { Id: field(4, "-", field(2, "/", "${AWS::StackId}")) }] };
}

export function samResources(stack: StackSpec, conditionFor: ConditionFor): Resources {
  const each = <T>(specs: Record<string, T>, make: (name: string, spec: T) => Resources): Resources[] =>
    Object.entries(specs).map(([name, spec]) => make(name, spec));
  const all = [
    ...stack.deadLetters.map((name) =>
      queue(stack, `${name}DeadLetters`, { MessageRetentionPeriod: stack.messages.deadLetterSeconds }),
    ),
    ...each(stack.queues, (name, { note, visibilitySeconds, deadLetters, maxReceiveCount }) => {
      const RedrivePolicy = { deadLetterTargetArn: `\${${deadLetters}DeadLetters.Arn}`, maxReceiveCount };
      return queue(stack, `${name}Queue`, { VisibilityTimeout: visibilitySeconds, RedrivePolicy }, note);
    }),
    ...each(stack.rules, rule),
    ...each(stack.functions, (name, spec) => lambda(name, spec, stack.messages.batchSize, conditionFor)),
    ...each(stack.roles, (name, spec) => role(name, spec, conditionFor)),
    extraTagsPolicy(stack.extraTagsPolicy, conditionFor),
    ...each(stack.alarms, (name, spec) => alarm(name, spec, conditionFor)),
    dashboard(stack.widgets, conditionFor),
  ];
  return Object.fromEntries(all.flatMap((resources) => Object.entries(resources)));
}

function queue({ messages }: StackSpec, id: string, own: object, note?: string): Resources {
  const Resource = `\${${id}.Arn}`;
  const sender = (Service: string, Condition: object): object => ({
    Effect: "Allow",
    Principal: { Service },
    Action: "sqs:SendMessage",
    Resource,
    Condition,
  });
  const insecure = { Bool: { "aws:SecureTransport": "false" } };
  const Statement: object[] = [
    { Effect: "Deny", Principal: { AWS: "*" }, Action: "sqs:*", Resource, Condition: insecure },
  ];
  if (id.startsWith("Events")) {
    Statement.push({
      note: "The policy names the rules by prefix, so that it can exist before they send their first event.",
      ...sender("events.amazonaws.com", { ArnLike: { "aws:SourceArn": withStackId(RULE_ARN + "offramp-${Id}-*") } }),
    });
  }
  if (id === "EventsQueue") {
    const fromTopic = { ArnEquals: { "aws:SourceArn": "${HookTopicArn}" } };
    Statement.push(onlyIf("HasHookTopic", sender("sns.amazonaws.com", fromTopic)));
  }
  return {
    [id]: {
      note,
      Type: "AWS::SQS::Queue",
      Properties: { SqsManagedSseEnabled: true, MaximumMessageSize: messages.maxBytes, ...own },
    },
    [`${id}Policy`]: {
      Type: "AWS::SQS::QueuePolicy",
      Properties: { Queues: [`\${${id}}`], PolicyDocument: { Version: VERSION, Statement } },
    },
  };
}

function rule(name: string, { note, description, pattern, schedule, input }: RuleSpec): Resources {
  const target = { Id: "Target0", Arn: "${EventsQueue.Arn}", DeadLetterConfig: { Arn: "${EventsDeadLetters.Arn}" } };
  const Properties = {
    Name: withStackId(`offramp-\${Id}-${name}Rule`),
    Description: description,
    State: "ENABLED",
    EventPattern: pattern,
    ScheduleExpression: schedule,
    Targets: [{ ...target, Input: input && JSON.stringify(input) }],
  };
  const DependsOn = ["EventsQueuePolicy", "EventsDeadLettersPolicy"];
  return { [`${name}Rule`]: { note, Type: "AWS::Events::Rule", DependsOn, Properties } };
}

function lambda(name: string, spec: FunctionSpec, BatchSize: number, conditionFor: ConditionFor): Resources {
  const cap = spec.concurrency && { MaximumConcurrency: spec.concurrency };
  const capParameter = solePlaceholder(String(spec.concurrency));
  return {
    [name]: {
      note: spec.note,
      Type: "AWS::Serverless::Function",
      Properties: {
        Description: spec.description,
        CodeUri: `../../target/lambda/offramp-${name.toLowerCase()}/bootstrap.zip`,
        Role: `\${${spec.role}Role.Arn}`,
        MemorySize: spec.memoryMb,
        Timeout: spec.timeoutSeconds,
        Environment: { Variables: { OFFRAMP_FUNCTION: name.toLowerCase(), ...spec.environment } },
      },
    },
    [`${name}Mapping`]: {
      note: "There is no batching window, because on a quiet queue any window can add 20 s.",
      Type: "AWS::Lambda::EventSourceMapping",
      Condition: name === "Intake" ? undefined : conditionFor(["not Shadow"]),
      Properties: {
        FunctionName: `\${${name}}`,
        EventSourceArn: `\${${spec.queue}Queue.Arn}`,
        BatchSize,
        FunctionResponseTypes: ["ReportBatchItemFailures"],
        ScalingConfig: capParameter ? onlyIf(conditionFor([capParameter]), cap) : cap,
      },
    },
  };
}

function role(name: string, { description, statements }: PolicySpec, conditionFor: ConditionFor): Resources {
  const Statement = statements.map(({ when, ...own }) => (when ? onlyIf(conditionFor(when), own) : own));
  const trust = { Effect: "Allow", Principal: { Service: "lambda.amazonaws.com" }, Action: "sts:AssumeRole" };
  return {
    [`${name}Role`]: {
      Type: "AWS::IAM::Role",
      Properties: {
        Description: description,
        PermissionsBoundary: onlyIf(conditionFor(["PermissionsBoundaryArn"]), "${PermissionsBoundaryArn}"),
        AssumeRolePolicyDocument: { Version: VERSION, Statement: [trust] },
        Policies: [{ PolicyName: "offramp", PolicyDocument: { Version: VERSION, Statement } }],
      },
    },
    [`${name}Access`]: {
      note: "`offramp manifest` binds this Kubernetes group to its RBAC.",
      Type: "AWS::EKS::AccessEntry",
      Properties: {
        ClusterName: "${ClusterName}",
        PrincipalArn: `\${${name}Role.Arn}`,
        Type: "STANDARD",
        KubernetesGroups: [KUBERNETES_GROUP],
      },
    },
  };
}

/** The document is a string because only a string can have the cluster's name in a key. */
function extraTagsPolicy({ note, description, statements }: PolicySpec, conditionFor: ConditionFor): Resources {
  const PolicyDocument = `{"Version":"${VERSION}","Statement":${jsonList(statements)}}\n`;
  return {
    ExtraTagsPolicy: {
      note,
      Type: "AWS::IAM::ManagedPolicy",
      Condition: conditionFor(["not Shadow", "ExtraTags"]),
      Properties: { Description: description, Roles: ["${DrainRole}"], PolicyDocument },
    },
  };
}

function alarm(name: string, spec: AlarmSpec, conditionFor: ConditionFor): Resources {
  const { namespace: Namespace, name: MetricName, statistic, seconds: Period } = spec.metric;
  const metric = (dimensions: Record<string, string>): object => ({
    Namespace,
    MetricName,
    Dimensions: Object.entries(dimensions).map(([Name, Value]) => ({ Name, Value })),
  });
  const parts = Object.entries(spec.sumOver ?? {}).map(([Id, dimensions]) => ({
    Id,
    ReturnData: false,
    MetricStat: { Metric: metric(dimensions), Period, Stat: statistic },
  }));
  const actions = onlyIf(conditionFor(["AlarmTopicArn"]), ["${AlarmTopicArn}"]);
  const Properties = {
    AlarmName: `offramp-\${ClusterName}-${name}`,
    AlarmDescription: spec.description,
    AlarmActions: actions,
    OKActions: actions,
    ...(spec.dimensions
      ? { ...metric(spec.dimensions), Statistic: statistic, Period }
      : { Metrics: [{ Id: "expr_1", Expression: "SUM(METRICS())", ReturnData: true }, ...parts] }),
    EvaluationPeriods: spec.periods,
    ComparisonOperator: spec.comparison,
    Threshold: spec.threshold,
    TreatMissingData: spec.missingData,
  };
  return { [`${name}Alarm`]: { Type: "AWS::CloudWatch::Alarm", Properties } };
}

function dashboard(widgets: object[], conditionFor: ConditionFor): Resources {
  const Properties = {
    DashboardName: "offramp-${ClusterName}-${AWS::Region}",
    DashboardBody: `{"widgets":${jsonList(widgets)}}\n`,
  };
  return {
    MetricsDashboard: { Type: "AWS::CloudWatch::Dashboard", Condition: conditionFor(["Dashboard"]), Properties },
  };
}

/** Returns a JSON list with each item as a paragraph, broken before its longer fields. */
function jsonList(items: object[]): string {
  const lines = items.map((item) => JSON.stringify(item).replace(/,(?="(Resource|Condition|metrics)"|\[)/g, ",\n   "));
  return `[\n  ${lines.join(",\n  ")}\n]`;
}
