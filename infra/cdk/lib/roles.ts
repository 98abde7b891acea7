import { Aws, Fn, Validations } from "aws-cdk-lib";
import * as eks from "aws-cdk-lib/aws-eks";
import * as iam from "aws-cdk-lib/aws-iam";
import type * as logs from "aws-cdk-lib/aws-logs";
import type * as sqs from "aws-cdk-lib/aws-sqs";
import type { Construct } from "constructs";
import { KUBERNETES_GROUP, MANAGED_TAG } from "./names";
import type { OfframpProps, Webhook } from "./props";

export interface RoleInputs extends OfframpProps {
  readonly logGroup: logs.ILogGroup;
  readonly eventsQueue: sqs.IQueue;
  readonly wakeQueue: sqs.IQueue;
  readonly sweepQueue: sqs.IQueue;
}

const RECEIVE = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"];
const CHANGE_GROUP = [
  "autoscaling:CompleteLifecycleAction",
  "autoscaling:RecordLifecycleActionHeartbeat",
  "autoscaling:SetDesiredCapacity",
  "autoscaling:TerminateInstanceInAutoScalingGroup",
  "autoscaling:UpdateAutoScalingGroup",
];
const CHANGE_INSTANCE = ["ec2:RebootInstances", "ec2:TerminateInstances"];
const ANY_GROUP = "autoScalingGroup:*:autoScalingGroupName/*";
const THROUGH_SERVICE = { Bool: { "aws:ViaAWSService": "true" }, StringEquals: { "aws:RequestedRegion": Aws.REGION } };

/** The role of intake and worker. */
export function addDrainRole(scope: Construct, inputs: RoleInputs): iam.Role {
  const statements = [
    allow(
      "ReadFleet",
      [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeAutoScalingInstances",
        "autoscaling:DescribeLifecycleHooks",
        "autoscaling:DescribeScalingActivities",
        "ec2:DescribeInstances",
        "ec2:DescribeInstanceStatus",
        "elasticloadbalancing:DescribeInstanceHealth",
        "elasticloadbalancing:DescribeLoadBalancers",
        "elasticloadbalancing:DescribeTargetGroups",
        "elasticloadbalancing:DescribeTargetHealth",
      ],
      "*",
    ),
    // A retirement reads the gates again before its first eviction.
    allow("ReadAlarms", ["cloudwatch:DescribeAlarms"], "*"),
    queryPrometheus(inputs),
    allow("ReceiveEvents", RECEIVE, inputs.eventsQueue.queueArn),
  ];
  if (!inputs.shadow) {
    const managed = { StringEquals: { [`aws:ResourceTag/${MANAGED_TAG}`]: inputs.clusterName } };
    statements.push(
      allow("SendAndReceiveWakeUps", ["sqs:SendMessage", ...RECEIVE], inputs.wakeQueue.queueArn),
      allow("AskSweeper", ["sqs:SendMessage"], inputs.sweepQueue.queueArn),
      allow("ChangeManagedGroups", CHANGE_GROUP, arn("autoscaling", ANY_GROUP), managed),
      allow("ChangeManagedInstances", CHANGE_INSTANCE, arn("ec2", "instance/*"), managed),
    );
    if (inputs.zonalLaunch !== false) {
      statements.push(
        allow("LaunchInManagedGroups", ["autoscaling:LaunchInstances"], arn("autoscaling", ANY_GROUP), managed),
        // LaunchInstances checks these two on its caller. A fleet has no tag to limit it by, so the role may not ask for one itself.
        allow("LetLaunchInstancesRun", ["ec2:CreateFleet", "ec2:DescribeLaunchTemplateVersions"], "*", THROUGH_SERVICE),
        ...runNodes(inputs),
      );
    }
  }
  const role = addRole(scope, "Drain", "Offramp intake and worker", inputs, statements);
  if (!inputs.shadow && inputs.extraTags?.length) addExtraTagsPolicy(scope, role, inputs.clusterName);
  return role;
}

export function addSweepRole(scope: Construct, inputs: RoleInputs): iam.Role {
  const statements = [
    allow(
      "ReadFleet",
      [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeAutoScalingInstances",
        "autoscaling:DescribeInstanceRefreshes",
        "autoscaling:DescribeLifecycleHooks",
        "ec2:DescribeInstances",
        "ec2:DescribeInstanceStatus",
        "ec2:DescribeLaunchTemplates",
        "ec2:DescribeLaunchTemplateVersions",
      ],
      "*",
    ),
    // Composite alarms and ARC's list cannot be narrowed.
    allow("ReadSignals", ["arc-zonal-shift:ListManagedResources", "cloudwatch:DescribeAlarms"], "*"),
    queryPrometheus(inputs),
    ...resolveImages(inputs),
    allow("ReadNodeGroups", ["eks:DescribeNodegroup"], arn("eks", `nodegroup/${inputs.clusterName}/*/*`)),
  ];
  if (!inputs.shadow) {
    statements.push(
      allow("SendWakeUps", ["sqs:SendMessage"], inputs.wakeQueue.queueArn),
      allow("SendAndReceiveSweepRequests", ["sqs:SendMessage", ...RECEIVE], inputs.sweepQueue.queueArn),
    );
    if (inputs.notifyTopic) statements.push(allow("Notify", ["sns:Publish"], inputs.notifyTopic.topicArn));
  }
  if (inputs.webhook) statements.push(readWebhookUrl(inputs.webhook));
  return addRole(scope, "Sweep", "Offramp sweeper", inputs, statements);
}

/** What EC2 checks if the fleet of `LaunchInstances` runs as the caller. */
function runNodes(inputs: RoleInputs): iam.PolicyStatement[] {
  const roleArns = inputs.nodeRoles?.map(({ roleArn }) => roleArn);
  if (!roleArns?.length) return [];
  const atLaunch = { StringEquals: { "ec2:CreateAction": ["CreateFleet", "RunInstances"] } };
  const toEc2 = { StringEquals: { "iam:PassedToService": ["ec2.amazonaws.com", "ec2.amazonaws.com.cn"] } };
  return [
    allow("RunNodes", ["ec2:RunInstances"], "*", THROUGH_SERVICE),
    allow("TagNewNodes", ["ec2:CreateTags"], "*", atLaunch),
    allow("PassNodeRoles", ["iam:PassRole"], roleArns, toEc2),
    ...resolveImages(inputs),
  ];
}

/** EC2 checks this on whoever has it resolve a template's `resolve:ssm:` AMI. */
function resolveImages({ imageParameters }: RoleInputs): iam.PolicyStatement[] {
  const read = ["ssm:GetParameters"];
  return [
    allow("ResolvePublicImages", read, `arn:${Aws.PARTITION}:ssm:${Aws.REGION}::parameter/aws/service/*`),
    ...(imageParameters ? [allow("ResolveOwnImages", read, arn("ssm", `parameter${imageParameters}`))] : []),
  ];
}

function queryPrometheus({ prometheusWorkspaceArns: named }: RoleInputs): iam.PolicyStatement {
  return allow("QueryPrometheus", ["aps:QueryMetrics"], named?.length ? named : arn("aps", "workspace/*"));
}

function readWebhookUrl({ urlFrom }: Webhook): iam.PolicyStatement {
  if ("parameterArn" in urlFrom) return allow("ReadWebhookParameter", ["ssm:GetParameter"], urlFrom.parameterArn);
  // A secret imported by name lacks the random suffix that IAM matches on.
  const secretArn = urlFrom.secretFullArn ?? `${urlFrom.secretArn}-??????`;
  return allow("ReadWebhookSecret", ["secretsmanager:GetSecretValue"], secretArn);
}

/** A role with what every function needs, and its way into the cluster. */
function addRole(
  scope: Construct,
  name: string,
  description: string,
  { clusterName, logGroup, network }: RoleInputs,
  own: iam.PolicyStatement[],
): iam.Role {
  const statements = [
    allow("Log", ["logs:CreateLogStream", "logs:PutLogEvents"], logGroup.logGroupArn),
    ...(network ? [joinVpc()] : []),
    allow("FindCluster", ["eks:DescribeCluster"], arn("eks", `cluster/${clusterName}`)),
    ...own,
  ];
  const role = new iam.Role(scope, `${name}Role`, {
    description,
    assumedBy: new iam.ServicePrincipal("lambda.amazonaws.com"),
    inlinePolicies: { offramp: new iam.PolicyDocument({ statements }) },
  });
  Validations.of(role).acknowledge({
    id: "AwsSolutions-IAM5",
    reason:
      "Describe calls and Lambda's network interfaces cannot be limited to a resource. Changes are limited by tag.",
  });
  new eks.CfnAccessEntry(scope, `${name}Access`, {
    clusterName,
    principalArn: role.roleArn,
    type: "STANDARD",
    kubernetesGroups: [KUBERNETES_GROUP],
  });
  return role;
}

function joinVpc(): iam.PolicyStatement {
  return allow(
    "JoinVpc",
    [
      "ec2:AssignPrivateIpAddresses",
      "ec2:CreateNetworkInterface",
      "ec2:DeleteNetworkInterface",
      "ec2:DescribeNetworkInterfaces",
      "ec2:DescribeSubnets",
      "ec2:UnassignPrivateIpAddresses",
    ],
    "*",
    // Lambda's own calls lack this key; the code's calls carry it.
    { Null: { "lambda:SourceFunctionArn": "true" } },
  );
}

/**
 * An extra tag may sit on the instances alone, and may be the same in every cluster. So IAM checks
 * the cluster's own tags, and the functions check the extra one.
 */
function addExtraTagsPolicy(scope: Construct, role: iam.IRole, clusterName: string): void {
  // The document is a string because the name may be a token, and one condition has it in a key.
  const cluster = "${ClusterName}";
  const where = "${AWS::Region}:${AWS::AccountId}";
  const hasClusterKey = { Null: { [`aws:ResourceTag/kubernetes.io/cluster/${cluster}`]: "false" } };
  const names = (key: string): object => ({ StringEquals: { [`aws:ResourceTag/${key}`]: cluster } });
  const statements = (actions: string[], service: string, resource: string, proofs: object[]): object[] =>
    proofs.map((proof) => ({
      Effect: "Allow",
      Action: actions,
      Resource: `arn:\${AWS::Partition}:${service}:${where}:${resource}`,
      Condition: { ...proof, StringEqualsIfExists: { [`aws:ResourceTag/${MANAGED_TAG}`]: cluster } },
    }));
  const document = {
    Version: "2012-10-17",
    Statement: [
      ...statements(CHANGE_GROUP, "autoscaling", ANY_GROUP, [hasClusterKey, names("eks:cluster-name")]),
      ...statements(CHANGE_INSTANCE, "ec2", "instance/*", [
        hasClusterKey,
        ...["eks:cluster-name", "aws:eks:cluster-name", "eks:eks-cluster-name"].map(names),
      ]),
    ],
  };
  const policy = new iam.CfnManagedPolicy(scope, "ExtraTagsPolicy", {
    description: "Offramp, changes to groups and instances that carry the cluster's own tag",
    roles: [role.roleName],
    policyDocument: Fn.sub(JSON.stringify(document), { ClusterName: clusterName }),
  });
  Validations.of(policy).acknowledge({
    id: "CloudFormation-Validate::E3510",
    reason: "CloudFormation takes a policy document as a JSON string too.",
  });
}

function allow(
  sid: string,
  actions: string[],
  resource: string | readonly string[],
  conditions?: iam.Conditions,
): iam.PolicyStatement {
  return new iam.PolicyStatement({ sid, actions, resources: [resource].flat(), conditions });
}

function arn(service: string, resource: string): string {
  return `arn:${Aws.PARTITION}:${service}:${Aws.REGION}:${Aws.ACCOUNT_ID}:${resource}`;
}
