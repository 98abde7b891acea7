import { Token } from "aws-cdk-lib";
import type * as ec2 from "aws-cdk-lib/aws-ec2";
import type * as iam from "aws-cdk-lib/aws-iam";
import type * as lambda from "aws-cdk-lib/aws-lambda";
import type * as logs from "aws-cdk-lib/aws-logs";
import type * as secretsmanager from "aws-cdk-lib/aws-secretsmanager";
import type * as sns from "aws-cdk-lib/aws-sns";
import type * as ssm from "aws-cdk-lib/aws-ssm";

export interface OfframpProps {
  /** The EKS cluster, in the stack's account and region. */
  readonly clusterName: string;
  /**
   * The directory that holds `offramp-intake/bootstrap.zip` and its two siblings.
   * @default the x86-64 zips inside a released package, or `target/lambda` in a checkout
   */
  readonly packageDirectory?: string;
  /**
   * What the zips were built for.
   * @default Architecture.X86_64
   */
  readonly architecture?: lambda.Architecture;
  /** Further tags that mark this cluster's instances as managed, each `key` or `key=value`. */
  readonly extraTags?: readonly string[];
  /**
   * The names of the lifecycle hooks to answer.
   * @default ["offramp-terminate", "offramp-launch"]
   */
  readonly hooks?: readonly string[];
  /** The functions log their plans and have no permission to act. */
  readonly shadow?: boolean;
  /** With `false`, the functions may not call `LaunchInstances`, so the group chooses each replacement's zone. */
  readonly zonalLaunch?: boolean;
  /** The nodes' roles. Lets `LaunchInstances` run instances with them, should AWS refuse it otherwise. */
  readonly nodeRoles?: readonly iam.IRole[];
  /** Lets a Roll start EKS's own update of a managed node group, which cannot be stopped. */
  readonly nodeGroupUpdates?: boolean;
  /**
   * The Prometheus workspaces that gates may query.
   * @default all in the stack's account and region
   */
  readonly prometheusWorkspaceArns?: readonly string[];
  /**
   * The most workers that run at once, from 2 to 1000.
   * @default no cap
   */
  readonly workerConcurrency?: number;
  /**
   * The sweeper's memory in MB, from 128 to 10240. More memory also gives it more processor time, for a large cluster.
   * @default 1024
   */
  readonly sweeperMemory?: number;
  /** Your SSM parameters that launch templates name their AMIs by, such as `/amis/*`. */
  readonly imageParameters?: string;
  /** The ARN of an SSM parameter that another account shares, and that launch templates name their AMI by. */
  readonly sharedImageParameterArn?: string;
  /** The SSM parameters to which a Roll may promote its AMI, such as `/amis/production`. It may end in `*`. */
  readonly promoteParameters?: string;
  /** Needed when the cluster's endpoint is private or restricted by address. */
  readonly network?: Network;
  /** Receives notifications about retirements. */
  readonly notifyTopic?: sns.ITopic;
  readonly webhook?: Webhook;
  /** Hears when an alarm fires and when it clears. */
  readonly alarmTopic?: sns.ITopic;
  /** Where your team reads Offramp's docs folder, with no slash at the end. Each alarm links to its runbook there. */
  readonly docsUrl?: string;
  /** Creates a CloudWatch dashboard. */
  readonly dashboard?: boolean;
  /** @default "info" */
  readonly logLevel?: "error" | "warn" | "info" | "debug";
  /** @default RetentionDays.ONE_MONTH */
  readonly logRetention?: logs.RetentionDays;
}

export interface Network {
  readonly vpc: ec2.IVpc;
  /** @default the VPC's private subnets */
  readonly subnets?: ec2.SubnetSelection;
  /** They must reach the cluster's endpoint on port 443. The cluster's own security group does. */
  readonly securityGroups: readonly ec2.ISecurityGroup[];
}

export interface Webhook {
  /** Holds the URL. The sweeper reads it at run time, so it never enters the template. */
  readonly urlFrom: ssm.IParameter | secretsmanager.ISecret;
  /** @default "template" if a template is given, else "json" */
  readonly format?: "json" | "slack" | "template";
  readonly template?: string;
  /**
   * With "important", the webhook gets only what someone should look at.
   * @default "important" for the format "slack", else "all"
   */
  readonly messages?: "important" | "all";
}

export interface AttachOptions {
  /** Also hold each new instance out of service until its node is Ready. */
  readonly launchHook?: boolean;
}

/** Refuses at synthesis what would otherwise fail in the deployment, or at the functions' start. */
export function validate(props: OfframpProps): void {
  const { clusterName, hooks, extraTags, network, webhook, prometheusWorkspaceArns, workerConcurrency } = props;
  const breaks = (text: string, pattern: RegExp): boolean => !Token.isUnresolved(text) && !pattern.test(text);

  if (breaks(clusterName, /^[0-9A-Za-z][\w-]{0,99}$/)) {
    throw new Error(`clusterName must be the name of an EKS cluster, not ${JSON.stringify(clusterName)}`);
  }
  if (hooks?.length === 0 || hooks?.some((hook) => breaks(hook, /^[\w/-]+$/))) {
    throw new Error(`hooks must list one hook name in each item, not ${JSON.stringify(hooks)}`);
  }
  if (extraTags?.some((tag) => breaks(tag, /^[^,=*?][^,*?]*$/))) {
    throw new Error(
      `extraTags must list one key or key=value in each item, without wildcards, not ${JSON.stringify(extraTags)}`,
    );
  }
  if (prometheusWorkspaceArns?.some((arn) => breaks(arn, /^arn:[a-z-]+:aps:[a-z\d-]+:\d{12}:workspace\/[\w*-]+$/))) {
    throw new Error(
      `prometheusWorkspaceArns must list ARNs of workspaces, not ${JSON.stringify(prometheusWorkspaceArns)}`,
    );
  }
  if (workerConcurrency !== undefined && breaks(String(workerConcurrency), /^([2-9]|[1-9]\d\d?|1000)$/)) {
    throw new Error(`workerConcurrency must be a whole number from 2 to 1000, not ${workerConcurrency}`);
  }
  const { sweeperMemory: memory } = props;
  const isMemorySize = (mb: number): boolean => Number.isInteger(mb) && mb >= 128 && mb <= 10240;
  if (memory !== undefined && !Token.isUnresolved(memory) && !isMemorySize(memory)) {
    throw new Error(`sweeperMemory must be a whole number of MB from 128 to 10240, not ${memory}`);
  }
  if (network?.securityGroups.length === 0) {
    throw new Error("network.securityGroups is empty. The cluster's own security group will do");
  }
  if (webhook?.format !== undefined && (webhook.format === "template") !== Boolean(webhook.template)) {
    throw new Error('webhook.template and the format "template" go together: give both or neither');
  }
}
