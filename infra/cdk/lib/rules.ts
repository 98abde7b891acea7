import { Duration, Stack } from "aws-cdk-lib";
import * as events from "aws-cdk-lib/aws-events";
import * as iam from "aws-cdk-lib/aws-iam";
import * as lambda from "aws-cdk-lib/aws-lambda";
import type { Construct } from "constructs";
import type { QueuePair } from "./queues";

/** EC2's events name no cluster, so intake tells ours from the rest. */
export function addEventRules(scope: Construct, { queue, deadLetters }: QueuePair, hooks: readonly string[]): void {
  // The stock SqsQueue target would grant more than SendMessage, in a statement for each rule.
  const toQueue = (id: string, props: events.RuleProps, input?: events.RuleTargetInput): events.Rule =>
    new events.Rule(scope, id, {
      ...props,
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

  for (const target of [queue, deadLetters]) {
    target.addToResourcePolicy(
      new iam.PolicyStatement({
        principals: [new iam.ServicePrincipal("events.amazonaws.com")],
        actions: ["sqs:SendMessage"],
        resources: [target.queueArn],
        conditions: { ArnEquals: { "aws:SourceArn": rules.map((rule) => rule.ruleArn) } },
      }),
    );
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
