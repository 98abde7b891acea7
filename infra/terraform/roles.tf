# Describe calls cannot be limited to a resource.

locals {
  acts            = !var.shadow
  any_group       = "${local.arn.autoscaling}:autoScalingGroup:*:autoScalingGroupName/*"
  any_instance    = "${local.arn.ec2}:instance/*"
  is_managed      = { StringEquals = { "aws:ResourceTag/offramp/managed" = var.cluster_name } }
  receive         = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
  change_instance = ["ec2:RebootInstances", "ec2:TerminateInstances"]
  change_group = [
    "autoscaling:CompleteLifecycleAction",
    "autoscaling:RecordLifecycleActionHeartbeat",
    "autoscaling:SetDesiredCapacity",
    "autoscaling:TerminateInstanceInAutoScalingGroup",
    "autoscaling:UpdateAutoScalingGroup",
  ]
  webhook_from    = local.notification_settings.OFFRAMP_WEBHOOK_URL_FROM
  workspaces      = coalescelist(var.prometheus_workspace_arns, ["${local.arn.aps}:workspace/*"])
  public_images   = "arn:${data.aws_partition.this.partition}:ssm:${local.region}::parameter/aws/service/*"
  own_images      = "${local.arn.ssm}:parameter${coalesce(var.image_parameters, "/")}"
  runs_nodes      = local.acts && var.zonal_launch && length(var.node_role_arns) > 0
  through_service = { Bool = { "aws:ViaAWSService" = "true" }, StringEquals = { "aws:RequestedRegion" = local.region } }

  # A statement that has `when` is granted only if that is true.
  common_statements = [
    { Sid = "Log", Action = ["logs:CreateLogStream", "logs:PutLogEvents"], Resource = "${aws_cloudwatch_log_group.this.arn}:*" },
    {
      when = var.network != null
      Sid  = "JoinVpc"
      Action = [
        "ec2:AssignPrivateIpAddresses",
        "ec2:CreateNetworkInterface",
        "ec2:DeleteNetworkInterface",
        "ec2:DescribeNetworkInterfaces",
        "ec2:DescribeSubnets",
        "ec2:UnassignPrivateIpAddresses",
      ]
      Resource = "*"
      # Lambda's own calls lack this key; the code's calls carry it.
      Condition = { Null = { "lambda:SourceFunctionArn" = "true" } }
    },
    { Sid = "FindCluster", Action = "eks:DescribeCluster", Resource = "${local.arn.eks}:cluster/${var.cluster_name}" },
  ]

  statements = {
    Drain = [
      {
        Sid = "ReadFleet"
        Action = [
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
        ]
        Resource = "*"
      },
      # A retirement reads the gates again before its first eviction.
      { Sid = "ReadAlarms", Action = "cloudwatch:DescribeAlarms", Resource = "*" },
      { Sid = "QueryPrometheus", Action = "aps:QueryMetrics", Resource = local.workspaces },
      { Sid = "ReceiveEvents", Action = local.receive, Resource = aws_sqs_queue.this["Events"].arn },
      { when = local.acts, Sid = "SendAndReceiveWakeUps", Action = concat(["sqs:SendMessage"], local.receive), Resource = aws_sqs_queue.this["Wake"].arn },
      { when = local.acts, Sid = "AskSweeper", Action = "sqs:SendMessage", Resource = aws_sqs_queue.this["Sweep"].arn },
      { when = local.acts, Sid = "ChangeManagedGroups", Action = local.change_group, Resource = local.any_group, Condition = local.is_managed },
      { when = local.acts, Sid = "ChangeManagedInstances", Action = local.change_instance, Resource = local.any_instance, Condition = local.is_managed },
      {
        when      = local.acts && var.zonal_launch
        Sid       = "LaunchInManagedGroups"
        Action    = "autoscaling:LaunchInstances"
        Resource  = local.any_group
        Condition = local.is_managed
      },
      # LaunchInstances checks these two on its caller. A fleet has no tag to limit it by, so the role may not ask for one itself.
      {
        when      = local.acts && var.zonal_launch
        Sid       = "LetLaunchInstancesRun"
        Action    = ["ec2:CreateFleet", "ec2:DescribeLaunchTemplateVersions"]
        Resource  = "*"
        Condition = local.through_service
      },
      # What EC2 checks if that fleet runs as the caller.
      { when = local.runs_nodes, Sid = "RunNodes", Action = "ec2:RunInstances", Resource = "*", Condition = local.through_service },
      {
        when      = local.runs_nodes
        Sid       = "TagNewNodes"
        Action    = "ec2:CreateTags"
        Resource  = "*"
        Condition = { StringEquals = { "ec2:CreateAction" = ["CreateFleet", "RunInstances"] } }
      },
      {
        when      = local.runs_nodes
        Sid       = "PassNodeRoles"
        Action    = "iam:PassRole"
        Resource  = var.node_role_arns
        Condition = { StringEquals = { "iam:PassedToService" = ["ec2.amazonaws.com", "ec2.amazonaws.com.cn"] } }
      },
      { when = local.runs_nodes, Sid = "ResolvePublicImages", Action = "ssm:GetParameters", Resource = local.public_images },
      { when = local.runs_nodes && var.image_parameters != null, Sid = "ResolveOwnImages", Action = "ssm:GetParameters", Resource = local.own_images },
    ]
    Sweep = [
      {
        Sid = "ReadFleet"
        Action = [
          "autoscaling:DescribeAutoScalingGroups",
          "autoscaling:DescribeAutoScalingInstances",
          "autoscaling:DescribeInstanceRefreshes",
          "autoscaling:DescribeLifecycleHooks",
          "ec2:DescribeInstances",
          "ec2:DescribeInstanceStatus",
          "ec2:DescribeLaunchTemplates",
          "ec2:DescribeLaunchTemplateVersions",
        ]
        Resource = "*"
      },
      # Composite alarms and ARC's list cannot be narrowed.
      { Sid = "ReadSignals", Action = ["arc-zonal-shift:ListManagedResources", "cloudwatch:DescribeAlarms"], Resource = "*" },
      { Sid = "QueryPrometheus", Action = "aps:QueryMetrics", Resource = local.workspaces },
      # EC2 checks this on whoever has it resolve a template's `resolve:ssm:` AMI.
      { Sid = "ResolvePublicImages", Action = "ssm:GetParameters", Resource = local.public_images },
      { when = var.image_parameters != null, Sid = "ResolveOwnImages", Action = "ssm:GetParameters", Resource = local.own_images },
      { Sid = "ReadNodeGroups", Action = "eks:DescribeNodegroup", Resource = "${local.arn.eks}:nodegroup/${var.cluster_name}/*/*" },
      { when = local.acts, Sid = "SendWakeUps", Action = "sqs:SendMessage", Resource = aws_sqs_queue.this["Wake"].arn },
      { when = local.acts, Sid = "SendAndReceiveSweepRequests", Action = concat(["sqs:SendMessage"], local.receive), Resource = aws_sqs_queue.this["Sweep"].arn },
      { when = local.acts && var.notify_topic_arn != null, Sid = "Notify", Action = "sns:Publish", Resource = var.notify_topic_arn },
      { when = can(regex("^arn:[^:]+:ssm:", local.webhook_from)), Sid = "ReadWebhookParameter", Action = "ssm:GetParameter", Resource = local.webhook_from },
      { when = can(regex("^arn:[^:]+:secretsmanager:", local.webhook_from)), Sid = "ReadWebhookSecret", Action = "secretsmanager:GetSecretValue", Resource = local.webhook_from },
    ]
  }

  roles = { Drain = "Offramp intake and worker", Sweep = "Offramp sweeper" }
}

resource "aws_iam_role" "this" {
  for_each = local.roles

  # Roles of all regions share one list of names.
  name                 = "${local.name}-${local.region}-${each.key}"
  description          = each.value
  permissions_boundary = var.permissions_boundary_arn
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "lambda.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
  tags = var.tags
}

resource "aws_iam_role_policy" "this" {
  for_each = local.roles

  name = "offramp"
  role = aws_iam_role.this[each.key].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      for statement in concat(local.common_statements, local.statements[each.key]) :
      merge({ Effect = "Allow" }, { for key, value in statement : key => value if key != "when" })
      if lookup(statement, "when", true)
    ]
  })
}

# An extra tag may sit on the instances alone, and may be the same in every cluster. So IAM checks
# the cluster's own tags, and the functions check the extra one.
resource "aws_iam_policy" "extra_tags" {
  count = local.acts && length(var.extra_tags) > 0 ? 1 : 0

  name        = "${local.name}-${local.region}-ExtraTags"
  description = "Offramp, changes to groups and instances that carry the cluster's own tag"
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = flatten([
      for target in [
        { actions = local.change_group, resource = local.any_group, keys = ["eks:cluster-name"] },
        { actions = local.change_instance, resource = local.any_instance, keys = ["eks:cluster-name", "aws:eks:cluster-name", "eks:eks-cluster-name"] },
        ] : [
        for proof in concat(
          [{ Null = { "aws:ResourceTag/kubernetes.io/cluster/${var.cluster_name}" = "false" } }],
          [for key in target.keys : { StringEquals = { "aws:ResourceTag/${key}" = var.cluster_name } }],
          ) : {
          Effect    = "Allow"
          Action    = target.actions
          Resource  = target.resource
          Condition = merge(proof, { StringEqualsIfExists = local.is_managed.StringEquals })
        }
      ]
    ])
  })
  tags = var.tags
}

resource "aws_iam_role_policy_attachment" "extra_tags" {
  count = length(aws_iam_policy.extra_tags)

  role       = aws_iam_role.this["Drain"].name
  policy_arn = aws_iam_policy.extra_tags[0].arn
}

# `offramp manifest` and the chart bind this Kubernetes group to their RBAC.
resource "aws_eks_access_entry" "this" {
  for_each = var.create_access_entries ? local.roles : {}

  cluster_name      = var.cluster_name
  principal_arn     = aws_iam_role.this[each.key].arn
  type              = "STANDARD"
  kubernetes_groups = ["offramp"]
  tags              = var.tags
}
