# Generated from infra/stack.yaml. Edit that, and run `make stacks`.

locals {
  queues = {
    Events = { visibilitySeconds = 30, deadLetters = "Events", maxReceiveCount = 30 }
    Wake   = { visibilitySeconds = 70, deadLetters = "Wake", maxReceiveCount = 13 }
    # Admissions and notifications that should not wait for the next sweep.
    Sweep = { visibilitySeconds = 70, deadLetters = "Wake", maxReceiveCount = 13 }
  }

  dead_letters = ["Events", "Wake"]

  messages = { maxBytes = 262144, batchSize = 10, deadLetterSeconds = 1209600 }

  functions = {
    Intake = {
      description    = "Offramp intake, which stores notices and starts drains"
      role           = "Drain"
      queue          = "Events"
      memoryMb       = 512
      timeoutSeconds = 20
      concurrency    = null
      environment    = {}
    }
    Worker = {
      description    = "Offramp worker, which carries each retirement to its end"
      role           = "Drain"
      queue          = "Wake"
      memoryMb       = 512
      timeoutSeconds = 60
      concurrency    = var.worker_concurrency
      environment    = {}
    }
    # A sweep may parse every pod of the cluster, and Lambda gives processor time in proportion to memory.
    Sweeper = {
      description    = "Offramp sweeper, which looks over the fleet each minute"
      role           = "Sweep"
      queue          = "Sweep"
      memoryMb       = var.sweeper_memory
      timeoutSeconds = 55
      concurrency    = 2
      environment = {
        OFFRAMP_NODE_GROUP_UPDATES = var.node_group_updates
        OFFRAMP_NOTIFY_TOPIC_ARN   = var.notify_topic_arn
        OFFRAMP_WEBHOOK_URL_FROM   = local.webhook_url_from
        OFFRAMP_WEBHOOK_FORMAT     = local.webhook_format
        OFFRAMP_WEBHOOK_TEMPLATE   = local.webhook_template
        OFFRAMP_WEBHOOK_MESSAGES   = local.webhook_messages
      }
    }
  }

  rules = {
    # EC2's events name no cluster, so intake drops those of other instances.
    Interruption = {
      description = "Offramp, interruptions and rebalance recommendations"
      pattern = {
        source = ["aws.ec2"]
        detail-type = [
          "EC2 Spot Instance Interruption Warning",
          "EC2 Capacity Reservation Instance Interruption Warning",
          "EC2 Instance Rebalance Recommendation",
        ]
      }
    }
    StateChange = {
      description = "Offramp, instances that stop or terminate"
      pattern = {
        source      = ["aws.ec2"]
        detail-type = ["EC2 Instance State-change Notification"]
        detail      = { state = ["stopping", "stopped", "shutting-down", "terminated"] }
      }
    }
    Health = {
      description = "Offramp, scheduled changes and degraded hardware"
      pattern = {
        source      = ["aws.health"]
        detail-type = ["AWS Health Event"]
        detail = {
          service           = ["EC2"]
          eventTypeCategory = ["scheduledChange", "issue"]
          eventScopeCode    = [{ anything-but = ["PUBLIC"] }, { exists = false }]
          eventRegion       = [local.region, { exists = false }]
        }
      }
    }
    Lifecycle = {
      description = "Offramp, lifecycle hooks"
      pattern = {
        source      = ["aws.autoscaling"]
        detail-type = ["EC2 Instance-terminate Lifecycle Action", "EC2 Instance-launch Lifecycle Action"]
        detail      = { LifecycleHookName = var.hooks }
      }
    }
    # The canary also keeps functions in a VPC from going inactive.
    Canary = { description = "Offramp, canary", schedule = "rate(5 minutes)", input = { offramp = "canary" } }
  }

  # An extra tag may be on instances only, or in every cluster. So IAM checks the cluster's tags, and the functions check the extra one.
  extra_tags_policy = {
    description = "Offramp, changes to groups and instances that carry the cluster's own tag"
    statements = [
      {
        Effect = "Allow"
        Action = [
          "autoscaling:CompleteLifecycleAction",
          "autoscaling:RecordLifecycleActionHeartbeat",
          "autoscaling:SetDesiredCapacity",
          "autoscaling:TerminateInstanceInAutoScalingGroup",
          "autoscaling:UpdateAutoScalingGroup",
        ]
        Resource = "arn:${local.partition}:autoscaling:${local.region}:${local.account_id}:autoScalingGroup:*:autoScalingGroupName/*"
        Condition = {
          Null                 = { "aws:ResourceTag/kubernetes.io/cluster/${var.cluster_name}" = "false" }
          StringEqualsIfExists = { "aws:ResourceTag/offramp/managed" = var.cluster_name }
        }
      },
      {
        Effect = "Allow"
        Action = [
          "autoscaling:CompleteLifecycleAction",
          "autoscaling:RecordLifecycleActionHeartbeat",
          "autoscaling:SetDesiredCapacity",
          "autoscaling:TerminateInstanceInAutoScalingGroup",
          "autoscaling:UpdateAutoScalingGroup",
        ]
        Resource = "arn:${local.partition}:autoscaling:${local.region}:${local.account_id}:autoScalingGroup:*:autoScalingGroupName/*"
        Condition = {
          StringEquals         = { "aws:ResourceTag/eks:cluster-name" = var.cluster_name }
          StringEqualsIfExists = { "aws:ResourceTag/offramp/managed" = var.cluster_name }
        }
      },
      {
        Effect   = "Allow"
        Action   = ["ec2:RebootInstances", "ec2:TerminateInstances"]
        Resource = "arn:${local.partition}:ec2:${local.region}:${local.account_id}:instance/*"
        Condition = {
          Null                 = { "aws:ResourceTag/kubernetes.io/cluster/${var.cluster_name}" = "false" }
          StringEqualsIfExists = { "aws:ResourceTag/offramp/managed" = var.cluster_name }
        }
      },
      {
        Effect   = "Allow"
        Action   = ["ec2:RebootInstances", "ec2:TerminateInstances"]
        Resource = "arn:${local.partition}:ec2:${local.region}:${local.account_id}:instance/*"
        Condition = {
          StringEquals         = { "aws:ResourceTag/eks:cluster-name" = var.cluster_name }
          StringEqualsIfExists = { "aws:ResourceTag/offramp/managed" = var.cluster_name }
        }
      },
      {
        Effect   = "Allow"
        Action   = ["ec2:RebootInstances", "ec2:TerminateInstances"]
        Resource = "arn:${local.partition}:ec2:${local.region}:${local.account_id}:instance/*"
        Condition = {
          StringEquals         = { "aws:ResourceTag/aws:eks:cluster-name" = var.cluster_name }
          StringEqualsIfExists = { "aws:ResourceTag/offramp/managed" = var.cluster_name }
        }
      },
      {
        Effect   = "Allow"
        Action   = ["ec2:RebootInstances", "ec2:TerminateInstances"]
        Resource = "arn:${local.partition}:ec2:${local.region}:${local.account_id}:instance/*"
        Condition = {
          StringEquals         = { "aws:ResourceTag/eks:eks-cluster-name" = var.cluster_name }
          StringEqualsIfExists = { "aws:ResourceTag/offramp/managed" = var.cluster_name }
        }
      },
    ]
  }

  alarms = {
    DeadLetters = {
      description = "Offramp could not handle an event, which now lies in a dead-letter queue. Read it there, and see whether its node needs a drain. Runbook: ${var.docs_url}/alarms.md#deadletters"
      metric      = { namespace = "AWS/SQS", name = "ApproximateNumberOfMessagesVisible", statistic = "Maximum", seconds = 300 }
      dimensions  = null
      sumOver = {
        events = { QueueName = aws_sqs_queue.dead_letters["Events"].name }
        wake   = { QueueName = aws_sqs_queue.dead_letters["Wake"].name }
      }
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "notBreaching"
    }
    FunctionErrors = {
      description = "One of Offramp's Lambda functions has been crashing or timing out for 10 minutes. Run `offramp doctor --cluster ${var.cluster_name}`. Runbook: ${var.docs_url}/alarms.md#functionerrors"
      metric      = { namespace = "AWS/Lambda", name = "Errors", statistic = "Sum", seconds = 300 }
      dimensions  = null
      sumOver = {
        intake  = { FunctionName = aws_lambda_function.this["Intake"].function_name }
        worker  = { FunctionName = aws_lambda_function.this["Worker"].function_name }
        sweeper = { FunctionName = aws_lambda_function.this["Sweeper"].function_name }
      }
      threshold   = 1
      periods     = 2
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "notBreaching"
    }
    SilentCanary = {
      description = "No test event has reached Offramp for 15 minutes, so spot interruptions and scale-ins may go undrained. Run `offramp doctor --cluster ${var.cluster_name}`. Runbook: ${var.docs_url}/alarms.md#silentcanary"
      metric      = { namespace = "Offramp", name = "Canary", statistic = "Sum", seconds = 300 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 3
      comparison  = "LessThanThreshold"
      missingData = "breaching"
    }
    SilentSweeper = {
      description = "Offramp's check of the fleet, due each minute, has not finished for 10 minutes, so repairs, Rolls and notifications have stopped. Run `offramp doctor --cluster ${var.cluster_name}`. Runbook: ${var.docs_url}/alarms.md#silentsweeper"
      metric      = { namespace = "Offramp", name = "ClusterUnreachable", statistic = "SampleCount", seconds = 300 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 2
      comparison  = "LessThanThreshold"
      missingData = "breaching"
    }
    ClusterUnreachable = {
      description = "Offramp has not reached the Kubernetes API for 5 minutes, so it can drain no node. Run `offramp doctor --cluster ${var.cluster_name}`. Runbook: ${var.docs_url}/alarms.md#clusterunreachable"
      metric      = { namespace = "Offramp", name = "ClusterUnreachable", statistic = "Minimum", seconds = 60 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 5
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "ignore"
    }
    StuckDrain = {
      description = "A drain has been blocked for 15 minutes. `offramp status` names the pod and the fix. Runbook: ${var.docs_url}/alarms.md#stuckdrain"
      metric      = { namespace = "Offramp", name = "StuckDrains", statistic = "Maximum", seconds = 60 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "ignore"
    }
    UnrepairedNode = {
      description = "An unhealthy node has been due for repair for 30 minutes, and nothing is repairing it. `offramp status` says why. Runbook: ${var.docs_url}/alarms.md#unrepairednode"
      metric      = { namespace = "Offramp", name = "UnrepairedNodes", statistic = "Maximum", seconds = 60 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "ignore"
    }
    UndrainedTermination = {
      description = "An instance went down with pods still on it. `offramp history` names them. Runbook: ${var.docs_url}/alarms.md#undrainedtermination"
      metric      = { namespace = "Offramp", name = "UndrainedTerminations", statistic = "Sum", seconds = 300 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "notBreaching"
    }
    ForcedTermination = {
      description = "An instance was terminated after pods were stopped by force, or a local volume was lost with it. `offramp history` names them. Runbook: ${var.docs_url}/alarms.md#forcedtermination"
      metric      = { namespace = "Offramp", name = "ForcedTerminations", statistic = "Sum", seconds = 300 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "notBreaching"
    }
    UnreadableObject = {
      description = "Offramp cannot read a Retirement or Roll, so the work on it has stopped. `offramp status` names it and the fix. Runbook: ${var.docs_url}/alarms.md#unreadableobject"
      metric      = { namespace = "Offramp", name = "UnreadableObjects", statistic = "Maximum", seconds = 60 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "ignore"
    }
    BrakeTripped = {
      description = "Offramp has stopped repairs, because too many nodes are unhealthy or new ones fail to join. `offramp status` says which. Runbook: ${var.docs_url}/alarms.md#braketripped"
      metric      = { namespace = "Offramp", name = "BrakesTripped", statistic = "Maximum", seconds = 60 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "ignore"
    }
    NotificationFailures = {
      description = "Offramp could not deliver a notification. The sweeper's log has its text and the reason. Runbook: ${var.docs_url}/alarms.md#notificationfailures"
      metric      = { namespace = "Offramp", name = "NotificationFailures", statistic = "Sum", seconds = 900 }
      dimensions  = { Cluster = var.cluster_name }
      sumOver     = null
      threshold   = 1
      periods     = 1
      comparison  = "GreaterThanOrEqualToThreshold"
      missingData = "notBreaching"
    }
  }

  widgets = [
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Retirements by cause and outcome"
        region = local.region
        stat   = "Sum"
        period = 300
        metrics = [
          [
            {
              id         = "retirements"
              expression = "SEARCH('{Offramp,Cluster,Cause,Outcome} MetricName=\"Retirements\" Cluster=\"${var.cluster_name}\"', 'Sum')"
            },
          ],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Under way"
        region = local.region
        stat   = "Maximum"
        period = 300
        metrics = [
          ["Offramp", "ActiveRetirements", "Cluster", var.cluster_name],
          ["Offramp", "BlockedDrains", "Cluster", var.cluster_name],
          ["Offramp", "StuckDrains", "Cluster", var.cluster_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Nodes"
        region = local.region
        stat   = "Maximum"
        period = 300
        metrics = [
          ["Offramp", "UnhealthyNodes", "Cluster", var.cluster_name],
          ["Offramp", "UnrepairedNodes", "Cluster", var.cluster_name],
          ["Offramp", "EmptyNodes", "Cluster", var.cluster_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title   = "Event to first eviction, p90"
        region  = local.region
        stat    = "p90"
        period  = 300
        metrics = [["Offramp", "FirstEvictionSeconds", "Cluster", var.cluster_name]]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title   = "Drain time, p90"
        region  = local.region
        stat    = "p90"
        period  = 300
        metrics = [["Offramp", "DrainSeconds", "Cluster", var.cluster_name]]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Forced and undrained"
        region = local.region
        stat   = "Sum"
        period = 300
        metrics = [
          ["Offramp", "PodsForced", "Cluster", var.cluster_name],
          ["Offramp", "ForcedTerminations", "Cluster", var.cluster_name],
          ["Offramp", "UndrainedTerminations", "Cluster", var.cluster_name],
          ["Offramp", "LocalVolumesLost", "Cluster", var.cluster_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Circuit breakers and reach"
        region = local.region
        stat   = "Maximum"
        period = 300
        metrics = [
          ["Offramp", "BrakesTripped", "Cluster", var.cluster_name],
          ["Offramp", "UnreadableObjects", "Cluster", var.cluster_name],
          ["Offramp", "ClusterUnreachable", "Cluster", var.cluster_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Canaries and failed notifications"
        region = local.region
        stat   = "Sum"
        period = 300
        metrics = [
          ["Offramp", "Canary", "Cluster", var.cluster_name],
          ["Offramp", "NotificationFailures", "Cluster", var.cluster_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Function errors"
        region = local.region
        stat   = "Sum"
        period = 300
        metrics = [
          ["AWS/Lambda", "Errors", "FunctionName", aws_lambda_function.this["Intake"].function_name],
          ["AWS/Lambda", "Errors", "FunctionName", aws_lambda_function.this["Worker"].function_name],
          ["AWS/Lambda", "Errors", "FunctionName", aws_lambda_function.this["Sweeper"].function_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Function throttles"
        region = local.region
        stat   = "Sum"
        period = 300
        metrics = [
          ["AWS/Lambda", "Throttles", "FunctionName", aws_lambda_function.this["Intake"].function_name],
          ["AWS/Lambda", "Throttles", "FunctionName", aws_lambda_function.this["Worker"].function_name],
          ["AWS/Lambda", "Throttles", "FunctionName", aws_lambda_function.this["Sweeper"].function_name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Oldest message, seconds"
        region = local.region
        stat   = "Maximum"
        period = 300
        metrics = [
          ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", aws_sqs_queue.this["Events"].name],
          ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", aws_sqs_queue.this["Wake"].name],
        ]
      }
    },
    {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title  = "Dead letters"
        region = local.region
        stat   = "Maximum"
        period = 300
        metrics = [
          ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", aws_sqs_queue.dead_letters["Events"].name],
          ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", aws_sqs_queue.dead_letters["Wake"].name],
        ]
      }
    },
  ]

  roles = { Drain = "Offramp intake and worker", Sweep = "Offramp sweeper" }

  # A statement that is null is left out.
  statements = {
    Drain = [
      {
        Sid      = "Log"
        Effect   = "Allow"
        Action   = ["logs:CreateLogStream", "logs:PutLogEvents"]
        Resource = "${aws_cloudwatch_log_group.this.arn}:*"
      },
      # Only Lambda's own calls lack lambda:SourceFunctionArn, so the code cannot use these actions.
      var.network != null ? {
        Sid    = "JoinVpc"
        Effect = "Allow"
        Action = [
          "ec2:AssignPrivateIpAddresses",
          "ec2:CreateNetworkInterface",
          "ec2:DeleteNetworkInterface",
          "ec2:DescribeNetworkInterfaces",
          "ec2:DescribeSubnets",
          "ec2:UnassignPrivateIpAddresses",
        ]
        Resource  = "*"
        Condition = { Null = { "lambda:SourceFunctionArn" = "true" } }
      } : null,
      {
        Sid      = "FindCluster"
        Effect   = "Allow"
        Action   = "eks:DescribeCluster"
        Resource = "arn:${local.partition}:eks:${local.region}:${local.account_id}:cluster/${var.cluster_name}"
      },
      {
        Sid    = "ReadFleet"
        Effect = "Allow"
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
      { Sid = "ReadAlarms", Effect = "Allow", Action = "cloudwatch:DescribeAlarms", Resource = "*" },
      length(var.prometheus_workspace_arns) > 0 ? {
        Sid      = "QueryPrometheus"
        Effect   = "Allow"
        Action   = "aps:QueryMetrics"
        Resource = var.prometheus_workspace_arns
      } : null,
      length(var.prometheus_workspace_arns) == 0 ? {
        Sid      = "QueryPrometheus"
        Effect   = "Allow"
        Action   = "aps:QueryMetrics"
        Resource = "arn:${local.partition}:aps:${local.region}:${local.account_id}:workspace/*"
      } : null,
      {
        Sid      = "ReceiveEvents"
        Effect   = "Allow"
        Action   = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
        Resource = aws_sqs_queue.this["Events"].arn
      },
      !var.shadow ? {
        Sid      = "SendAndReceiveWakeUps"
        Effect   = "Allow"
        Action   = ["sqs:SendMessage", "sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
        Resource = aws_sqs_queue.this["Wake"].arn
      } : null,
      !var.shadow ? {
        Sid      = "AskSweeper"
        Effect   = "Allow"
        Action   = "sqs:SendMessage"
        Resource = aws_sqs_queue.this["Sweep"].arn
      } : null,
      !var.shadow ? {
        Sid    = "ChangeManagedGroups"
        Effect = "Allow"
        Action = [
          "autoscaling:CompleteLifecycleAction",
          "autoscaling:RecordLifecycleActionHeartbeat",
          "autoscaling:SetDesiredCapacity",
          "autoscaling:TerminateInstanceInAutoScalingGroup",
          "autoscaling:UpdateAutoScalingGroup",
        ]
        Resource  = "arn:${local.partition}:autoscaling:${local.region}:${local.account_id}:autoScalingGroup:*:autoScalingGroupName/*"
        Condition = { StringEquals = { "aws:ResourceTag/offramp/managed" = var.cluster_name } }
      } : null,
      !var.shadow ? {
        Sid       = "ChangeManagedInstances"
        Effect    = "Allow"
        Action    = ["ec2:RebootInstances", "ec2:TerminateInstances"]
        Resource  = "arn:${local.partition}:ec2:${local.region}:${local.account_id}:instance/*"
        Condition = { StringEquals = { "aws:ResourceTag/offramp/managed" = var.cluster_name } }
      } : null,
      !var.shadow && var.zonal_launch ? {
        Sid       = "LaunchInManagedGroups"
        Effect    = "Allow"
        Action    = "autoscaling:LaunchInstances"
        Resource  = "arn:${local.partition}:autoscaling:${local.region}:${local.account_id}:autoScalingGroup:*:autoScalingGroupName/*"
        Condition = { StringEquals = { "aws:ResourceTag/offramp/managed" = var.cluster_name } }
      } : null,
      # LaunchInstances needs these of its caller. No tag can limit a fleet, so the role may not create one directly.
      !var.shadow && var.zonal_launch ? {
        Sid       = "LetLaunchInstancesRun"
        Effect    = "Allow"
        Action    = ["ec2:CreateFleet", "ec2:DescribeLaunchTemplateVersions"]
        Resource  = "*"
        Condition = { Bool = { "aws:ViaAWSService" = "true" }, StringEquals = { "aws:RequestedRegion" = local.region } }
      } : null,
      # EC2 checks this statement and the next four if the fleet runs with the caller's permissions.
      !var.shadow && var.zonal_launch && length(var.node_role_arns) > 0 ? {
        Sid       = "RunNodes"
        Effect    = "Allow"
        Action    = "ec2:RunInstances"
        Resource  = "*"
        Condition = { Bool = { "aws:ViaAWSService" = "true" }, StringEquals = { "aws:RequestedRegion" = local.region } }
      } : null,
      !var.shadow && var.zonal_launch && length(var.node_role_arns) > 0 ? {
        Sid       = "TagNewNodes"
        Effect    = "Allow"
        Action    = "ec2:CreateTags"
        Resource  = "*"
        Condition = { StringEquals = { "ec2:CreateAction" = ["CreateFleet", "RunInstances"] } }
      } : null,
      !var.shadow && var.zonal_launch && length(var.node_role_arns) > 0 ? {
        Sid       = "PassNodeRoles"
        Effect    = "Allow"
        Action    = "iam:PassRole"
        Resource  = var.node_role_arns
        Condition = { StringEquals = { "iam:PassedToService" = ["ec2.amazonaws.com", "ec2.amazonaws.com.cn"] } }
      } : null,
      !var.shadow && var.zonal_launch && length(var.node_role_arns) > 0 ? {
        Sid      = "ResolvePublicImages"
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = "arn:${local.partition}:ssm:${local.region}::parameter/aws/service/*"
      } : null,
      !var.shadow && var.zonal_launch && length(var.node_role_arns) > 0 && var.image_parameters != null ? {
        Sid      = "ResolveOwnImages"
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = "arn:${local.partition}:ssm:${local.region}:${local.account_id}:parameter${var.image_parameters}"
      } : null,
      !var.shadow && var.zonal_launch && length(var.node_role_arns) > 0 && var.shared_image_parameter_arn != null ? {
        Sid      = "ResolveSharedImages"
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = var.shared_image_parameter_arn
      } : null,
    ]
    Sweep = [
      {
        Sid      = "Log"
        Effect   = "Allow"
        Action   = ["logs:CreateLogStream", "logs:PutLogEvents"]
        Resource = "${aws_cloudwatch_log_group.this.arn}:*"
      },
      # Only Lambda's own calls lack lambda:SourceFunctionArn, so the code cannot use these actions.
      var.network != null ? {
        Sid    = "JoinVpc"
        Effect = "Allow"
        Action = [
          "ec2:AssignPrivateIpAddresses",
          "ec2:CreateNetworkInterface",
          "ec2:DeleteNetworkInterface",
          "ec2:DescribeNetworkInterfaces",
          "ec2:DescribeSubnets",
          "ec2:UnassignPrivateIpAddresses",
        ]
        Resource  = "*"
        Condition = { Null = { "lambda:SourceFunctionArn" = "true" } }
      } : null,
      {
        Sid      = "FindCluster"
        Effect   = "Allow"
        Action   = "eks:DescribeCluster"
        Resource = "arn:${local.partition}:eks:${local.region}:${local.account_id}:cluster/${var.cluster_name}"
      },
      {
        Sid    = "ReadFleet"
        Effect = "Allow"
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
      # Reading composite alarms and listing ARC's resources cannot be limited to a resource.
      {
        Sid      = "ReadSignals"
        Effect   = "Allow"
        Action   = ["arc-zonal-shift:ListManagedResources", "cloudwatch:DescribeAlarms"]
        Resource = "*"
      },
      length(var.prometheus_workspace_arns) > 0 ? {
        Sid      = "QueryPrometheus"
        Effect   = "Allow"
        Action   = "aps:QueryMetrics"
        Resource = var.prometheus_workspace_arns
      } : null,
      length(var.prometheus_workspace_arns) == 0 ? {
        Sid      = "QueryPrometheus"
        Effect   = "Allow"
        Action   = "aps:QueryMetrics"
        Resource = "arn:${local.partition}:aps:${local.region}:${local.account_id}:workspace/*"
      } : null,
      # EC2 needs this of a caller that asks it to resolve a launch template's `resolve:ssm:` AMI.
      {
        Sid      = "ResolvePublicImages"
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = "arn:${local.partition}:ssm:${local.region}::parameter/aws/service/*"
      },
      var.image_parameters != null ? {
        Sid      = "ResolveOwnImages"
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = "arn:${local.partition}:ssm:${local.region}:${local.account_id}:parameter${var.image_parameters}"
      } : null,
      var.shared_image_parameter_arn != null ? {
        Sid      = "ResolveSharedImages"
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = var.shared_image_parameter_arn
      } : null,
      !var.shadow && var.promote_parameters != null ? {
        Sid      = "PromoteImages"
        Effect   = "Allow"
        Action   = "ssm:PutParameter"
        Resource = "arn:${local.partition}:ssm:${local.region}:${local.account_id}:parameter${var.promote_parameters}"
      } : null,
      # Parameter Store looks up an AMI as its caller before it stores the id.
      !var.shadow && var.promote_parameters != null ? { Sid = "ValidatePromotedImages", Effect = "Allow", Action = "ec2:DescribeImages", Resource = "*" } : null,
      {
        Sid      = "ReadNodeGroups"
        Effect   = "Allow"
        Action   = "eks:DescribeNodegroup"
        Resource = "arn:${local.partition}:eks:${local.region}:${local.account_id}:nodegroup/${var.cluster_name}/*/*"
      },
      # Offramp's tag is on the Auto Scaling group and not on the node group, so only the code can check it.
      !var.shadow && var.node_group_updates ? {
        Sid      = "UpdateNodeGroups"
        Effect   = "Allow"
        Action   = ["eks:DescribeUpdate", "eks:UpdateNodegroupVersion"]
        Resource = "arn:${local.partition}:eks:${local.region}:${local.account_id}:nodegroup/${var.cluster_name}/*/*"
      } : null,
      # EKS checks this statement and the next on whoever updates a group that has a launch template.
      !var.shadow && var.node_group_updates ? {
        Sid       = "LetEksUseTemplates"
        Effect    = "Allow"
        Action    = "ec2:RunInstances"
        Resource  = "*"
        Condition = { Bool = { "aws:ViaAWSService" = "true" }, StringEquals = { "aws:RequestedRegion" = local.region } }
      } : null,
      !var.shadow && var.node_group_updates ? {
        Sid       = "LetTemplatesTag"
        Effect    = "Allow"
        Action    = "ec2:CreateTags"
        Resource  = "*"
        Condition = { StringEquals = { "ec2:CreateAction" = "RunInstances" } }
      } : null,
      !var.shadow ? {
        Sid      = "SendWakeUps"
        Effect   = "Allow"
        Action   = "sqs:SendMessage"
        Resource = aws_sqs_queue.this["Wake"].arn
      } : null,
      !var.shadow ? {
        Sid      = "SendAndReceiveSweepRequests"
        Effect   = "Allow"
        Action   = ["sqs:SendMessage", "sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
        Resource = aws_sqs_queue.this["Sweep"].arn
      } : null,
      !var.shadow && var.notify_topic_arn != null ? { Sid = "Notify", Effect = "Allow", Action = "sns:Publish", Resource = var.notify_topic_arn } : null,
      local.with_webhook_parameter ? {
        Sid      = "ReadWebhookParameter"
        Effect   = "Allow"
        Action   = "ssm:GetParameter"
        Resource = local.webhook_url_from
      } : null,
      local.with_webhook_secret ? {
        Sid      = "ReadWebhookSecret"
        Effect   = "Allow"
        Action   = "secretsmanager:GetSecretValue"
        Resource = local.webhook_url_from
      } : null,
    ]
  }
}
