import { Aws, Duration, Fn, Stack } from "aws-cdk-lib";
import * as events from "aws-cdk-lib/aws-events";
import * as iam from "aws-cdk-lib/aws-iam";
import * as lambda from "aws-cdk-lib/aws-lambda";
import type { Construct } from "constructs";
import type { QueuePair } from "./queues";

/** EC2's events name no cluster, so intake tells ours from the rest. */
export function addEventRules(scope: Construct, { queue, deadLetters }: QueuePair, hooks: readonly string[]): void {
  const stackId = Fn.select(4, Fn.split("-", Fn.select(2, Fn.split("/", Aws.STACK_ID))));
  const prefix = `offramp-${stackId}${scope.node.addr.slice(-8)}-`;
  // The stock SqsQueue target would grant more than SendMessage, in a statement for each rule.
  const toQueue = (id: string, props: events.RuleProps, input?: events.RuleTargetInput): events.Rule =>
    new events.Rule(scope, id, {
      ...props,
      ruleName: prefix + id,
      targets: [{ bind: () => ({ arn: queue.queueArn, deadLetterConfig: { arn: deadLetters.queueArn }, input }) }],
    });

  const rules = [
    toQueue("InterruptionRule", {
      description: "Offramp, interruptions and rebalance recommendations",
      eventPattern: {
        source: ["aws.ec2"],
        detailType: [
          "EC2 Spot Instance Interruption Warning",
          "EC2 Capacity Reservation Instance Interruption Warning",
          "EC2 Instance Rebalance Recommendation",
        ],
      },
    }),
    toQueue("StateChangeRule", {
      description: "Offramp, instances that stop or terminate",
      eventPattern: {
        source: ["aws.ec2"],
        detailType: ["EC2 Instance State-change Notification"],
        detail: { state: ["stopping", "stopped", "shutting-down", "terminated"] },
      },
    }),
    toQueue("HealthRule", {
      description: "Offramp, scheduled changes and degraded hardware",
      eventPattern: {
        source: ["aws.health"],
        detailType: ["AWS Health Event"],
        detail: {
          service: ["EC2"],
          eventTypeCategory: ["scheduledChange", "issue"],
          eventScopeCode: [{ "anything-but": ["PUBLIC"] }, { exists: false }],
          eventRegion: [Stack.of(scope).region, { exists: false }],
        },
      },
    }),
    toQueue("LifecycleRule", {
      description: "Offramp, lifecycle hooks",
      eventPattern: {
        source: ["aws.autoscaling"],
        detailType: ["EC2 Instance-terminate Lifecycle Action", "EC2 Instance-launch Lifecycle Action"],
        detail: { LifecycleHookName: [...hooks] },
      },
    }),
    // The canary also keeps functions in a VPC from going inactive.
    toQueue(
      "CanaryRule",
      { description: "Offramp, canary", schedule: events.Schedule.rate(Duration.minutes(5)) },
      events.RuleTargetInput.fromObject({ offramp: "canary" }),
    ),
  ];

  // The rules are granted by name, so that they can come after the policies and lose no early event.
  // The second pattern is for the unnamed rules of the first release, while an upgrade replaces them.
  const sources = [`${prefix}*`, `${Aws.STACK_NAME}-*Rule*`].map(
    (name) => `arn:${Aws.PARTITION}:events:${Aws.REGION}:${Aws.ACCOUNT_ID}:rule/${name}`,
  );
  for (const target of [queue, deadLetters]) {
    const { policyDependable } = target.addToResourcePolicy(
      new iam.PolicyStatement({
        principals: [new iam.ServicePrincipal("events.amazonaws.com")],
        actions: ["sqs:SendMessage"],
        resources: [target.queueArn],
        conditions: { ArnLike: { "aws:SourceArn": sources } },
      }),
    );
    if (policyDependable) for (const rule of rules) rule.node.addDependency(policyDependable);
  }
}

/** The next sweep is a failed one's retry, so neither EventBridge nor Lambda makes another. */
export function addSweepSchedule(scope: Construct, sweeper: lambda.IFunction): void {
  const interval = Duration.minutes(1);
  const retryPolicy = { maximumEventAgeInSeconds: interval.toSeconds(), maximumRetryAttempts: 0 };
  const rule = new events.Rule(scope, "SweepRule", {
    description: "Offramp, sweep",
    schedule: events.Schedule.rate(interval),
    targets: [{ bind: () => ({ arn: sweeper.functionArn, retryPolicy }) }],
  });
  new lambda.CfnPermission(scope, "SweepPermission", {
    functionName: sweeper.functionArn,
    action: "lambda:InvokeFunction",
    principal: "events.amazonaws.com",
    sourceArn: rule.ruleArn,
  });
  new lambda.EventInvokeConfig(scope, "SweeperInvokeConfig", {
    function: sweeper,
    maxEventAge: interval,
    retryAttempts: 0,
  });
}
