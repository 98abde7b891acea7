resource "aws_cloudwatch_event_rule" "events" {
  for_each = local.rules

  name                = "${local.rule_prefix}${each.key}Rule"
  description         = each.value.description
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

# A failed sweep is not retried, because the next one follows in a minute.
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
