import { Stack } from "aws-cdk-lib";
import * as cloudwatch from "aws-cdk-lib/aws-cloudwatch";
import type { Construct } from "constructs";
import type { OfframpProps } from "./props";
import { fill, STACK, type Values } from "./stack";

export function addDashboard(scope: Construct, { clusterName }: OfframpProps, values: Values): void {
  const stack = Stack.of(scope);
  new cloudwatch.CfnDashboard(scope, "MetricsDashboard", {
    // A dashboard's name must be unique across regions.
    dashboardName: `offramp-${clusterName}-${stack.region}`,
    dashboardBody: stack.toJsonString({ widgets: fill(STACK.widgets, values) }),
  });
}
