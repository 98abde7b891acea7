import { Stack } from "aws-cdk-lib";
import * as cloudwatch from "aws-cdk-lib/aws-cloudwatch";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";
import type { Monitored } from "./alarms";
import { METRIC_NAMESPACE } from "./names";

type Lines = unknown[][];

export function addDashboard(scope: Construct, monitored: Monitored): void {
  const { clusterName, events, wake, intake, worker, sweeper } = monitored;
  const stack = Stack.of(scope);
  const own = (...metrics: string[]): Lines =>
    metrics.map((metric) => [METRIC_NAMESPACE, metric, "Cluster", clusterName]);
  const ofFunctions = (metric: string): Lines =>
    [intake, worker, sweeper].map(({ functionName }) => ["AWS/Lambda", metric, "FunctionName", functionName]);
  const ofQueues = (metric: string, ...queues: sqs.IQueue[]): Lines =>
    queues.map(({ queueName }) => ["AWS/SQS", metric, "QueueName", queueName]);
  const graph = (title: string, stat: string, metrics: Lines): object => ({
    type: "metric",
    width: 8,
    height: 6,
    properties: { title, region: stack.region, stat, period: 300, metrics },
  });
  const search = `SEARCH('{${METRIC_NAMESPACE},Cluster,Cause,Outcome} MetricName="Retirements" Cluster="${clusterName}"', 'Sum')`;

  const widgets = [
    graph("Retirements by cause and outcome", "Sum", [[{ id: "retirements", expression: search }]]),
    graph("Under way", "Maximum", own("ActiveRetirements", "BlockedDrains", "StuckDrains")),
    graph("Nodes", "Maximum", own("UnhealthyNodes", "UnrepairedNodes", "EmptyNodes")),
    graph("Event to first eviction, p90", "p90", own("FirstEvictionSeconds")),
    graph("Drain time, p90", "p90", own("DrainSeconds")),
    graph(
      "Forced and undrained",
      "Sum",
      own("PodsForced", "ForcedTerminations", "UndrainedTerminations", "LocalVolumesLost"),
    ),
    graph("Circuit breakers and reach", "Maximum", own("BrakesTripped", "UnreadableObjects", "ClusterUnreachable")),
    graph("Canaries and failed notifications", "Sum", own("Canary", "NotificationFailures")),
    graph("Function errors", "Sum", ofFunctions("Errors")),
    graph("Function throttles", "Sum", ofFunctions("Throttles")),
    graph("Oldest message, seconds", "Maximum", ofQueues("ApproximateAgeOfOldestMessage", events.queue, wake.queue)),
    graph(
      "Dead letters",
      "Maximum",
      ofQueues("ApproximateNumberOfMessagesVisible", events.deadLetters, wake.deadLetters),
    ),
  ];
  new cloudwatch.CfnDashboard(scope, "MetricsDashboard", {
    // Dashboards of all regions share one list of names.
    dashboardName: `offramp-${clusterName}-${stack.region}`,
    dashboardBody: stack.toJsonString({ widgets }),
  });
}
