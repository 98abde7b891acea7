import { Duration, RemovalPolicy, Tags } from "aws-cdk-lib";
import * as autoscaling from "aws-cdk-lib/aws-autoscaling";
import type * as iam from "aws-cdk-lib/aws-iam";
import * as logs from "aws-cdk-lib/aws-logs";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import { Construct } from "constructs";
import { addAlarms } from "./alarms";
import { addDashboard } from "./dashboard";
import { addFunctions } from "./functions";
import { DEFAULT_HOOKS, LAUNCH_HOOK, MANAGED_TAG, TERMINATE_HOOK } from "./names";
import { validate, type AttachOptions, type OfframpProps } from "./props";
import { addQueue, addQueuePair } from "./queues";
import { addEventRules, addSweepSchedule } from "./rules";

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

    const events = addQueuePair(this, "Events", Duration.seconds(30));
    const wake = addQueuePair(this, "Wake", Duration.seconds(70));
    const sweepQueue = addQueue(this, "Sweep", Duration.seconds(70), wake.deadLetters);
    const logGroup = new logs.LogGroup(this, "Logs", {
      logGroupName: `/offramp/${props.clusterName}`,
      retention: props.logRetention ?? logs.RetentionDays.ONE_MONTH,
      removalPolicy: RemovalPolicy.DESTROY,
    });
    const functions = addFunctions(this, {
      ...props,
      logGroup,
      eventsQueue: events.queue,
      wakeQueue: wake.queue,
      sweepQueue,
    });
    addEventRules(this, events, props.hooks ?? DEFAULT_HOOKS);
    addSweepSchedule(this, functions.sweeper);

    const monitored = { ...functions, clusterName: props.clusterName, events, wake };
    addAlarms(this, monitored, props.alarmTopic);
    if (props.dashboard) addDashboard(this, monitored);

    this.eventsQueue = events.queue;
    this.sweepRole = functions.sweeper.grantPrincipal;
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
