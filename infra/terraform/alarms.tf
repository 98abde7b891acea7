resource "aws_cloudwatch_metric_alarm" "this" {
  for_each = local.alarms

  alarm_name          = "offramp-${var.cluster_name}-${each.key}"
  alarm_description   = each.value.description
  alarm_actions       = var.alarm_topic_arn[*]
  ok_actions          = var.alarm_topic_arn[*]
  comparison_operator = each.value.comparison
  threshold           = each.value.threshold
  evaluation_periods  = each.value.periods
  treat_missing_data  = each.value.missingData
  tags                = var.tags

  # An alarm watches either one metric, with these arguments, or a sum, with the queries below.
  namespace   = each.value.sumOver == null ? each.value.metric.namespace : null
  metric_name = each.value.sumOver == null ? each.value.metric.name : null
  statistic   = each.value.sumOver == null ? each.value.metric.statistic : null
  period      = each.value.sumOver == null ? each.value.metric.seconds : null
  dimensions  = each.value.dimensions

  dynamic "metric_query" {
    for_each = each.value.sumOver[*]

    content {
      id          = "expr_1"
      expression  = "SUM(METRICS())"
      return_data = true
    }
  }

  dynamic "metric_query" {
    for_each = merge(each.value.sumOver, {})

    content {
      id          = metric_query.key
      return_data = false

      metric {
        namespace   = each.value.metric.namespace
        metric_name = each.value.metric.name
        dimensions  = metric_query.value
        period      = each.value.metric.seconds
        stat        = each.value.metric.statistic
      }
    }
  }
}
