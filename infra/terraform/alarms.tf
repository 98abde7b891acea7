locals {
  # A count is of things that happened. A gauge is a sweep's reading, and keeps its state while no
  # sweep reports. Silence is something regular that stopped.
  missing_data = { count = "notBreaching", gauge = "ignore", silence = "breaching" }

  alarms = {
    DeadLetters = {
      meaning = "A message could not be handled and lies in a dead-letter queue."
      kind    = "count"
      sum = {
        namespace = "AWS/SQS"
        metric    = "ApproximateNumberOfMessagesVisible"
        statistic = "Maximum"
        of        = { for name, queue in aws_sqs_queue.dead_letters : lower(name) => { QueueName = queue.name } }
      }
    }
    FunctionErrors = {
      meaning = "A function has been crashing or timing out for 10 minutes."
      kind    = "count"
      periods = 2
      sum = {
        namespace = "AWS/Lambda"
        metric    = "Errors"
        statistic = "Sum"
        of        = { for name, function in aws_lambda_function.this : lower(name) => { FunctionName = function.function_name } }
      }
    }
    SilentCanary = {
      meaning = "No canary came through for 15 minutes, so notices may be going unhandled."
      kind    = "silence"
      periods = 3
      own     = { metric = "Canary", statistic = "Sum", minutes = 5 }
    }
    SilentSweeper = {
      meaning = "No sweep ended for 10 minutes."
      kind    = "silence"
      periods = 2
      own     = { metric = "ClusterUnreachable", statistic = "SampleCount", minutes = 5 }
    }
    ClusterUnreachable = {
      meaning = "The cluster could not be read for 5 minutes."
      kind    = "gauge"
      periods = 5
      own     = { metric = "ClusterUnreachable", statistic = "Minimum", minutes = 1 }
    }
    StuckDrain = {
      meaning = "A drain has been blocked for 15 minutes."
      kind    = "gauge"
      own     = { metric = "StuckDrains", statistic = "Maximum", minutes = 1 }
    }
    UnrepairedNode = {
      meaning = "A node has been due for repair for 30 minutes and nothing is repairing it."
      kind    = "gauge"
      own     = { metric = "UnrepairedNodes", statistic = "Maximum", minutes = 1 }
    }
    UndrainedTermination = {
      meaning = "An instance went away with pods still on it."
      kind    = "count"
      own     = { metric = "UndrainedTerminations", statistic = "Sum", minutes = 5 }
    }
    ForcedTermination = {
      meaning = "An instance went away after pods were forced off it, or with a local volume."
      kind    = "count"
      own     = { metric = "ForcedTerminations", statistic = "Sum", minutes = 5 }
    }
    UnreadableObject = {
      meaning = "A Retirement or Roll cannot be decoded, so its work has stopped."
      kind    = "gauge"
      own     = { metric = "UnreadableObjects", statistic = "Maximum", minutes = 1 }
    }
    BrakeTripped = {
      meaning = "A circuit breaker has stopped repairs or replacements."
      kind    = "gauge"
      own     = { metric = "BrakesTripped", statistic = "Maximum", minutes = 1 }
    }
    NotificationFailures = {
      meaning = "A notification could not be delivered."
      kind    = "count"
      own     = { metric = "NotificationFailures", statistic = "Sum", minutes = 15 }
    }
  }
}

resource "aws_cloudwatch_metric_alarm" "this" {
  for_each = local.alarms

  alarm_name          = "offramp-${var.cluster_name}-${each.key}"
  alarm_description   = "${each.value.meaning} Runbook: docs/alarms.md#${lower(each.key)}"
  alarm_actions       = var.alarm_topic_arn[*]
  ok_actions          = var.alarm_topic_arn[*]
  comparison_operator = each.value.kind == "silence" ? "LessThanThreshold" : "GreaterThanOrEqualToThreshold"
  threshold           = 1
  evaluation_periods  = try(each.value.periods, 1)
  treat_missing_data  = local.missing_data[each.value.kind]
  tags                = var.tags

  namespace   = can(each.value.own) ? "Offramp" : null
  dimensions  = can(each.value.own) ? { Cluster = var.cluster_name } : null
  metric_name = try(each.value.own.metric, null)
  statistic   = try(each.value.own.statistic, null)
  period      = try(each.value.own.minutes * 60, null)

  dynamic "metric_query" {
    for_each = contains(keys(each.value), "sum") ? ["expr_1"] : []

    content {
      id          = metric_query.value
      expression  = "SUM(METRICS())"
      return_data = true
    }
  }

  dynamic "metric_query" {
    for_each = lookup(each.value, "sum", { of = {} }).of

    content {
      id          = metric_query.key
      return_data = false

      metric {
        namespace   = each.value.sum.namespace
        metric_name = each.value.sum.metric
        dimensions  = metric_query.value
        period      = 300
        stat        = each.value.sum.statistic
      }
    }
  }
}
