import { Aws, Duration, Fn } from "aws-cdk-lib";
import * as events from "aws-cdk-lib/aws-events";
import * as iam from "aws-cdk-lib/aws-iam";
import * as lambda from "aws-cdk-lib/aws-lambda";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";
import { fill, STACK, type Values } from "./stack";

export function addEventRules(scope: Construct, queue: sqs.IQueue, deadLetters: sqs.IQueue, values: Values): void {
  const stackId = Fn.select(4, Fn.split("-", Fn.select(2, Fn.split("/", Aws.STACK_ID))));
  const prefix = `offramp-${stackId}${scope.node.addr.slice(-8)}-`;
  const rules = Object.entries(fill(STACK.rules, values)).map(([name, rule]) => {
    const input = rule.input && events.RuleTargetInput.fromObject(rule.input);
    return new events.Rule(scope, `${name}Rule`, {
      ruleName: `${prefix}${name}Rule`,
      description: rule.description,
      eventPattern: rule.pattern,
      schedule: rule.schedule ? events.Schedule.expression(rule.schedule) : undefined,
      // The CDK's SqsQueue target would grant more than SendMessage, in a statement for each rule.
      targets: [{ bind: () => ({ arn: queue.queueArn, deadLetterConfig: { arn: deadLetters.queueArn }, input }) }],
    });
  });

  // The policies name the rules by prefix, so that they can exist before a rule sends its first event.
  const source = `arn:${Aws.PARTITION}:events:${Aws.REGION}:${Aws.ACCOUNT_ID}:rule/${prefix}*`;
  for (const target of [queue, deadLetters]) {
    const { policyDependable } = target.addToResourcePolicy(
      new iam.PolicyStatement({
        principals: [new iam.ServicePrincipal("events.amazonaws.com")],
        actions: ["sqs:SendMessage"],
        resources: [target.queueArn],
        conditions: { ArnLike: { "aws:SourceArn": source } },
      }),
    );
    if (policyDependable) for (const rule of rules) rule.node.addDependency(policyDependable);
  }
}

/** Runs the sweeper each minute. A failed sweep is not retried, because the next one follows. */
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
