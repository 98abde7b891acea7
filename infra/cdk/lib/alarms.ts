import { Duration } from "aws-cdk-lib";
import * as cloudwatch from "aws-cdk-lib/aws-cloudwatch";
import { SnsAction } from "aws-cdk-lib/aws-cloudwatch-actions";
import type * as sns from "aws-cdk-lib/aws-sns";
import type { Construct } from "constructs";
import type { Functions } from "./functions";
import { METRIC_NAMESPACE } from "./names";
import type { QueuePair } from "./queues";

/** What the alarms and the dashboard look at. */
export interface Monitored extends Functions {
  readonly clusterName: string;
  readonly events: QueuePair;
  readonly wake: QueuePair;
}

const { GREATER_THAN_OR_EQUAL_TO_THRESHOLD, LESS_THAN_THRESHOLD } = cloudwatch.ComparisonOperator;
const { BREACHING, IGNORE, NOT_BREACHING } = cloudwatch.TreatMissingData;

const KINDS = {
  /** Something happened. */
  count: { comparisonOperator: GREATER_THAN_OR_EQUAL_TO_THRESHOLD, treatMissingData: NOT_BREACHING },
  /** A sweep's reading. The alarm keeps its state while no sweep reports. */
  gauge: { comparisonOperator: GREATER_THAN_OR_EQUAL_TO_THRESHOLD, treatMissingData: IGNORE },
  /** Something regular stopped. */
  silence: { comparisonOperator: LESS_THAN_THRESHOLD, treatMissingData: BREACHING },
};

interface Spec {
  readonly meaning: string;
  readonly kind: keyof typeof KINDS;
  readonly metric: cloudwatch.IMetric;
  readonly periods?: number;
}

export function addAlarms(scope: Construct, monitored: Monitored, topic: sns.ITopic | undefined): void {
  for (const [name, { meaning, kind, metric, periods }] of Object.entries(specs(monitored))) {
    const alarm = new cloudwatch.Alarm(scope, `${name}Alarm`, {
      ...KINDS[kind],
      alarmName: `offramp-${monitored.clusterName}-${name}`,
      alarmDescription: `${meaning} Runbook: docs/alarms.md#${name.toLowerCase()}`,
      metric,
      threshold: 1,
      evaluationPeriods: periods ?? 1,
    });
    if (topic) {
      alarm.addAlarmAction(new SnsAction(topic));
      alarm.addOkAction(new SnsAction(topic));
    }
  }
}

function specs({ clusterName, events, wake, intake, worker, sweeper }: Monitored): Record<string, Spec> {
  const own = (metricName: string, statistic: string, minutes: number): cloudwatch.IMetric =>
    new cloudwatch.Metric({
      namespace: METRIC_NAMESPACE,
      metricName,
      dimensionsMap: { Cluster: clusterName },
      statistic,
      period: Duration.minutes(minutes),
    });
  const total = (usingMetrics: Record<string, cloudwatch.IMetric>): cloudwatch.IMetric =>
    new cloudwatch.MathExpression({ expression: "SUM(METRICS())", usingMetrics });

  return {
    DeadLetters: {
      meaning: "A message could not be handled and lies in a dead-letter queue.",
      kind: "count",
      metric: total({
        events: events.deadLetters.metricApproximateNumberOfMessagesVisible(),
        wake: wake.deadLetters.metricApproximateNumberOfMessagesVisible(),
      }),
    },
    FunctionErrors: {
      meaning: "A function has been crashing or timing out for 10 minutes.",
      kind: "count",
      metric: total({ intake: intake.metricErrors(), worker: worker.metricErrors(), sweeper: sweeper.metricErrors() }),
      periods: 2,
    },
    SilentCanary: {
      meaning: "No canary came through for 15 minutes, so notices may be going unhandled.",
      kind: "silence",
      metric: own("Canary", "Sum", 5),
      periods: 3,
    },
    SilentSweeper: {
      meaning: "No sweep ended for 10 minutes.",
      kind: "silence",
      metric: own("ClusterUnreachable", "SampleCount", 5),
      periods: 2,
    },
    ClusterUnreachable: {
      meaning: "The cluster could not be read for 5 minutes.",
      kind: "gauge",
      metric: own("ClusterUnreachable", "Minimum", 1),
      periods: 5,
    },
    StuckDrain: {
      meaning: "A drain has been blocked for 15 minutes.",
      kind: "gauge",
      metric: own("StuckDrains", "Maximum", 1),
    },
    UnrepairedNode: {
      meaning: "A node has been due for repair for 30 minutes and nothing is repairing it.",
      kind: "gauge",
      metric: own("UnrepairedNodes", "Maximum", 1),
    },
    UndrainedTermination: {
      meaning: "An instance went away with pods still on it.",
      kind: "count",
      metric: own("UndrainedTerminations", "Sum", 5),
    },
    ForcedTermination: {
      meaning: "An instance went away after pods were forced off it, or with a local volume.",
      kind: "count",
      metric: own("ForcedTerminations", "Sum", 5),
    },
    UnreadableObject: {
      meaning: "A Retirement or Roll cannot be decoded, so its work has stopped.",
      kind: "gauge",
      metric: own("UnreadableObjects", "Maximum", 1),
    },
    BrakeTripped: {
      meaning: "A circuit breaker has stopped repairs or replacements.",
      kind: "gauge",
      metric: own("BrakesTripped", "Maximum", 1),
    },
    NotificationFailures: {
      meaning: "A notification could not be delivered.",
      kind: "count",
      metric: own("NotificationFailures", "Sum", 15),
    },
  };
}
