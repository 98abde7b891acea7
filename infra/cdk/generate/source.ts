// Reads infra/stack.yaml and expands its short forms, so that no stack has to.
import { ComparisonOperator, TreatMissingData } from "aws-cdk-lib/aws-cloudwatch";
import { parse } from "yaml";
import { named, type AlarmSpec, type PolicySpec, type StackSpec } from "../lib/stack";

interface Alarm {
  meaning: string;
  kind: string;
  metric: Omit<AlarmSpec["metric"], "namespace"> & { namespace?: string };
  periods?: number;
  sumOver?: AlarmSpec["sumOver"];
}

interface Graph {
  title: string;
  stat: string;
  metrics: (string | unknown[])[];
}

interface Source extends Omit<StackSpec, "alarms"> {
  messages: StackSpec["messages"] & { retrySeconds: number };
  alarms: Record<string, Alarm>;
  graphs: Graph[];
}

const NAMESPACE = "Offramp";
const CLUSTER = "${ClusterName}";
const { GREATER_THAN_OR_EQUAL_TO_THRESHOLD, LESS_THAN_THRESHOLD } = ComparisonOperator;
const ALARM_KINDS = {
  count: { comparison: GREATER_THAN_OR_EQUAL_TO_THRESHOLD, missingData: TreatMissingData.NOT_BREACHING },
  gauge: { comparison: GREATER_THAN_OR_EQUAL_TO_THRESHOLD, missingData: TreatMissingData.IGNORE },
  silence: { comparison: LESS_THAN_THRESHOLD, missingData: TreatMissingData.BREACHING },
};

export function mapValues<T, U>(entries: Record<string, T>, map: (value: T, key: string) => U): Record<string, U> {
  return Object.fromEntries(Object.entries(entries).map(([key, value]) => [key, map(value, key)]));
}

export function readSource(text: string): StackSpec {
  const source = parse(text) as Source;
  const { retrySeconds, ...messages } = source.messages;
  return {
    queues: mapValues(source.queues, (queue) => ({
      ...queue,
      maxReceiveCount: Math.ceil(retrySeconds / queue.visibilitySeconds),
    })),
    deadLetters: [...new Set(Object.values(source.queues).map(({ deadLetters }) => deadLetters))],
    messages,
    functions: source.functions,
    rules: source.rules,
    roles: mapValues(source.roles, policy),
    extraTagsPolicy: policy(source.extraTagsPolicy),
    alarms: mapValues(source.alarms, alarm),
    widgets: source.graphs.map(widget),
  };
}

function policy(spec: PolicySpec): PolicySpec {
  const allow = { Effect: "Allow" } as const;
  return {
    ...spec,
    statements: spec.statements.map(({ Sid, ...rest }) => ({ ...(Sid && { Sid }), ...allow, ...rest })),
  };
}

function alarm({ meaning, kind, metric, periods = 1, sumOver = null }: Alarm, name: string): AlarmSpec {
  return {
    description: `${meaning} Runbook: \${DocsUrl}/alarms.md#${name.toLowerCase()}`,
    metric: { namespace: NAMESPACE, ...metric },
    dimensions: sumOver ? null : { Cluster: CLUSTER },
    sumOver,
    threshold: 1,
    periods,
    ...named(ALARM_KINDS, kind),
  };
}

function widget({ title, stat, metrics: lines }: Graph): object {
  const metrics = lines.map((line) => (typeof line === "string" ? [NAMESPACE, line, "Cluster", CLUSTER] : line));
  const properties = { title, region: "${AWS::Region}", stat, period: 300, metrics };
  return { type: "metric", width: 8, height: 6, properties };
}
