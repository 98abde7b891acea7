import { Duration, RemovalPolicy, Tags } from "aws-cdk-lib";
import * as autoscaling from "aws-cdk-lib/aws-autoscaling";
import type * as iam from "aws-cdk-lib/aws-iam";
import * as logs from "aws-cdk-lib/aws-logs";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import { Construct } from "constructs";
import { addAlarms } from "./alarms";
import { addDashboard } from "./dashboard";
import { addFunctions } from "./functions";
import { LAUNCH_HOOK, MANAGED_TAG, TERMINATE_HOOK } from "./names";
import { parameters } from "./parameters";
import { validate, type AttachOptions, type OfframpProps } from "./props";
import { addQueues } from "./queues";
import { addRoles } from "./roles";
import { addEventRules, addSweepSchedule } from "./rules";
import { named } from "./stack";

/**
 * Offramp's AWS side for one EKS cluster: the same resources as the SAM template.
 * The cluster's side comes from `offramp manifest`.
 */
export class Offramp extends Construct {
  /** The queue that intake reads, for hooks that send to SQS or through SNS. */
  readonly eventsQueue: sqs.IQueue;
  /** The sweeper's role, to grant the KMS key of an encrypted topic, parameter or secret. */
  readonly sweepRole: iam.IGrantable;

  constructor(
    scope: Construct,
    id: string,
    private readonly props: OfframpProps,
  ) {
    super(scope, id);
    validate(props);

    const queues = addQueues(this);
    const logGroup = new logs.LogGroup(this, "Logs", {
      logGroupName: `/offramp/${props.clusterName}`,
      retention: props.logRetention ?? logs.RetentionDays.ONE_MONTH,
      removalPolicy: RemovalPolicy.DESTROY,
    });
    const values = parameters(props);
    values.set("Logs.Arn", logGroup.logGroupArn);
    for (const [name, queue] of Object.entries(queues)) {
      values.set(`${name}.Arn`, queue.queueArn).set(`${name}.QueueName`, queue.queueName);
    }

    const roles = addRoles(this, props, values);
    const functions = addFunctions(this, { props, values, queues, roles, logGroup });
    for (const [name, { functionName }] of Object.entries(functions)) values.set(name, functionName);

    this.eventsQueue = named(queues, "EventsQueue");
    this.sweepRole = named(roles, "Sweep");
    addEventRules(this, this.eventsQueue, named(queues, "EventsDeadLetters"), values);
    addSweepSchedule(this, named(functions, "Sweeper"));
    addAlarms(this, props, values);
    if (props.dashboard) addDashboard(this, props, values);
  }

  /**
   * Tags the group as managed and adds the terminate hook.
   * In shadow mode it only tags: an unanswered hook would hold up each termination.
   */
  attach(group: autoscaling.AutoScalingGroup, options: AttachOptions = {}): void {
    Tags.of(group).add(MANAGED_TAG, this.props.clusterName, {
      includeResourceTypes: [autoscaling.CfnAutoScalingGroup.CFN_RESOURCE_TYPE_NAME],
    });
    if (this.props.shadow) return;
    this.addHook(group, TERMINATE_HOOK, autoscaling.LifecycleTransition.INSTANCE_TERMINATING);
    if (options.launchHook) this.addHook(group, LAUNCH_HOOK, autoscaling.LifecycleTransition.INSTANCE_LAUNCHING);
  }

  private addHook(
    group: autoscaling.AutoScalingGroup,
    name: string,
    transition: autoscaling.LifecycleTransition,
  ): void {
    if (this.props.hooks?.includes(name) === false) {
      throw new Error(`attach adds the hook ${name}, which nothing would answer. Add it to the hooks prop`);
    }
    // With these two values, a stack that is gone holds an instance for five minutes at most.
    group.addLifecycleHook(name, {
      lifecycleHookName: name,
      lifecycleTransition: transition,
      heartbeatTimeout: Duration.minutes(5),
      defaultResult: autoscaling.DefaultResult.CONTINUE,
    });
  }
}
