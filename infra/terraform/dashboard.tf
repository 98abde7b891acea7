locals {
  function_names = [for name in ["Intake", "Worker", "Sweeper"] : aws_lambda_function.this[name].function_name]

  # `own` names Offramp's metrics, and `lines` gives others in full.
  graphs = [
    {
      title = "Retirements by cause and outcome"
      stat  = "Sum"
      lines = [[{
        id         = "retirements"
        expression = "SEARCH('{Offramp,Cluster,Cause,Outcome} MetricName=\"Retirements\" Cluster=\"${var.cluster_name}\"', 'Sum')"
      }]]
    },
    { title = "Under way", stat = "Maximum", own = ["ActiveRetirements", "BlockedDrains", "StuckDrains"] },
    { title = "Nodes", stat = "Maximum", own = ["UnhealthyNodes", "UnrepairedNodes", "EmptyNodes"] },
    { title = "Event to first eviction, p90", stat = "p90", own = ["FirstEvictionSeconds"] },
    { title = "Drain time, p90", stat = "p90", own = ["DrainSeconds"] },
    { title = "Forced and undrained", stat = "Sum", own = ["PodsForced", "ForcedTerminations", "UndrainedTerminations", "LocalVolumesLost"] },
    { title = "Circuit breakers and reach", stat = "Maximum", own = ["BrakesTripped", "UnreadableObjects", "ClusterUnreachable"] },
    { title = "Canaries and failed notifications", stat = "Sum", own = ["Canary", "NotificationFailures"] },
    { title = "Function errors", stat = "Sum", lines = [for name in local.function_names : ["AWS/Lambda", "Errors", "FunctionName", name]] },
    { title = "Function throttles", stat = "Sum", lines = [for name in local.function_names : ["AWS/Lambda", "Throttles", "FunctionName", name]] },
    {
      title = "Oldest message, seconds"
      stat  = "Maximum"
      lines = [for name in ["Events", "Wake"] : ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", aws_sqs_queue.this[name].name]]
    },
    {
      title = "Dead letters"
      stat  = "Maximum"
      lines = [for queue in aws_sqs_queue.dead_letters : ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", queue.name]]
    },
  ]
}

resource "aws_cloudwatch_dashboard" "this" {
  count = var.dashboard ? 1 : 0

  # Dashboards of all regions share one list of names.
  dashboard_name = "offramp-${var.cluster_name}-${local.region}"
  dashboard_body = jsonencode({
    widgets = [for graph in local.graphs : {
      type   = "metric"
      width  = 8
      height = 6
      properties = {
        title   = graph.title
        region  = local.region
        stat    = graph.stat
        period  = 300
        metrics = try(graph.lines, [for name in graph.own : ["Offramp", name, "Cluster", var.cluster_name]])
      }
    }]
  })
}
