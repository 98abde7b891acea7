# EC2's events name no cluster, so intake tells ours from the rest.

locals {
  rules = {
    Interruption = {
      description = "interruptions and rebalance recommendations"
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
      description = "instances that stop or terminate"
      pattern = {
        source      = ["aws.ec2"]
        detail-type = ["EC2 Instance State-change Notification"]
        detail      = { state = ["stopping", "stopped", "shutting-down", "terminated"] }
      }
    }
    Health = {
      description = "scheduled changes and degraded hardware"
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
      description = "lifecycle hooks"
      pattern = {
        source      = ["aws.autoscaling"]
        detail-type = ["EC2 Instance-terminate Lifecycle Action", "EC2 Instance-launch Lifecycle Action"]
        detail      = { LifecycleHookName = var.hooks }
      }
    }
    # The canary also keeps functions in a VPC from going inactive.
    Canary = { description = "canary", schedule = "rate(5 minutes)", input = { offramp = "canary" } }
  }
}

resource "aws_cloudwatch_event_rule" "events" {
  for_each = local.rules

  name                = "${local.rule_prefix}${each.key}Rule"
  description         = "Offramp, ${each.value.description}"
  state               = "ENABLED"
  event_pattern       = try(jsonencode(each.value.pattern), null)
  schedule_expression = try(each.value.schedule, null)
  tags                = var.tags
}

resource "aws_cloudwatch_event_target" "events" {
  for_each = local.rules

  rule      = aws_cloudwatch_event_rule.events[each.key].name
  target_id = "Target0"
  arn       = aws_sqs_queue.this["Events"].arn
  input     = try(jsonencode(each.value.input), null)

  dead_letter_config {
    arn = aws_sqs_queue.dead_letters["Events"].arn
  }

  depends_on = [aws_sqs_queue_policy.this]
}

resource "aws_cloudwatch_event_rule" "sweep" {
  name                = "${local.name}-SweepRule"
  description         = "Offramp, sweep"
  state               = "ENABLED"
  schedule_expression = "rate(1 minute)"
  tags                = var.tags
}

# The next sweep is a failed one's retry, so neither EventBridge nor Lambda makes another.
resource "aws_cloudwatch_event_target" "sweep" {
  rule      = aws_cloudwatch_event_rule.sweep.name
  target_id = "Target0"
  arn       = aws_lambda_function.this["Sweeper"].arn

  retry_policy {
    maximum_event_age_in_seconds = 60
    maximum_retry_attempts       = 0
  }

  depends_on = [aws_lambda_permission.sweep]
}

resource "aws_lambda_function_event_invoke_config" "sweep" {
  function_name                = aws_lambda_function.this["Sweeper"].function_name
  qualifier                    = "$LATEST"
  maximum_event_age_in_seconds = 60
  maximum_retry_attempts       = 0
}

resource "aws_lambda_permission" "sweep" {
  function_name = aws_lambda_function.this["Sweeper"].function_name
  action        = "lambda:InvokeFunction"
  principal     = "events.amazonaws.com"
  source_arn    = aws_cloudwatch_event_rule.sweep.arn
}
