import { Duration } from "aws-cdk-lib";
import * as cloudwatch from "aws-cdk-lib/aws-cloudwatch";
import { SnsAction } from "aws-cdk-lib/aws-cloudwatch-actions";
import type { Construct } from "constructs";
import type { OfframpProps } from "./props";
import { fill, STACK, type AlarmSpec, type Values } from "./stack";

export function addAlarms(scope: Construct, { clusterName, alarmTopic }: OfframpProps, values: Values): void {
  for (const [name, spec] of Object.entries(fill(STACK.alarms, values))) {
    const alarm = new cloudwatch.Alarm(scope, `${name}Alarm`, {
      alarmName: `offramp-${clusterName}-${name}`,
      alarmDescription: spec.description,
      metric: watchedMetric(spec),
      comparisonOperator: spec.comparison,
      threshold: spec.threshold,
      evaluationPeriods: spec.periods,
      treatMissingData: spec.missingData,
    });
    if (alarmTopic) {
      alarm.addAlarmAction(new SnsAction(alarmTopic));
      alarm.addOkAction(new SnsAction(alarmTopic));
    }
  }
}

function watchedMetric({ metric, dimensions, sumOver }: AlarmSpec): cloudwatch.IMetric {
  const { namespace, name: metricName, statistic } = metric;
  const period = Duration.seconds(metric.seconds);
  const of = (dimensionsMap?: cloudwatch.DimensionsMap): cloudwatch.IMetric =>
    new cloudwatch.Metric({ namespace, metricName, dimensionsMap, statistic, period });
  if (!sumOver) return of(dimensions ?? undefined);
  const usingMetrics = Object.fromEntries(Object.entries(sumOver).map(([id, part]) => [id, of(part)]));
  return new cloudwatch.MathExpression({ expression: "SUM(METRICS())", usingMetrics, period });
}
