# A failed message comes back well inside a spot notice's two minutes, and is tried for a quarter
# of an hour before it is dead-lettered.

resource "aws_sqs_queue" "dead_letters" {
  for_each = toset(["Events", "Wake"])

  name                      = "${local.name}-${each.key}DeadLetters"
  sqs_managed_sse_enabled   = true
  max_message_size          = 262144
  message_retention_seconds = 1209600
  tags                      = var.tags
}

resource "aws_sqs_queue" "this" {
  for_each = {
    Events = { visibility = 30, dead_letters = "Events" }
    Wake   = { visibility = 70, dead_letters = "Wake" }
    Sweep  = { visibility = 70, dead_letters = "Wake" }
  }

  name                       = "${local.name}-${each.key}Queue"
  sqs_managed_sse_enabled    = true
  max_message_size           = 262144
  visibility_timeout_seconds = each.value.visibility
  redrive_policy = jsonencode({
    deadLetterTargetArn = aws_sqs_queue.dead_letters[each.value.dead_letters].arn
    maxReceiveCount     = ceil(900 / each.value.visibility)
  })
  tags = var.tags
}

resource "aws_sqs_queue_policy" "this" {
  for_each = merge(
    { for name, queue in aws_sqs_queue.this : "${name}Queue" => queue },
    { for name, queue in aws_sqs_queue.dead_letters : "${name}DeadLetters" => queue },
  )

  queue_url = each.value.url
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = concat(
      [{
        Effect    = "Deny"
        Principal = { AWS = "*" }
        Action    = "sqs:*"
        Resource  = each.value.arn
        Condition = { Bool = { "aws:SecureTransport" = "false" } }
      }],
      # The rules are granted by name, so that they can come after the policies and lose no early event.
      [for source in ["${local.arn.events}:rule/${local.rule_prefix}*"] : {
        Effect    = "Allow"
        Principal = { Service = "events.amazonaws.com" }
        Action    = "sqs:SendMessage"
        Resource  = each.value.arn
        Condition = { ArnLike = { "aws:SourceArn" = source } }
      } if startswith(each.key, "Events")],
      [for topic in var.hook_topic_arns : {
        Effect    = "Allow"
        Principal = { Service = "sns.amazonaws.com" }
        Action    = "sqs:SendMessage"
        Resource  = each.value.arn
        Condition = { ArnEquals = { "aws:SourceArn" = topic } }
      } if each.key == "EventsQueue"],
    )
  })
}

resource "aws_sns_topic_subscription" "hooks" {
  count = length(var.hook_topic_arns)

  topic_arn = var.hook_topic_arns[count.index]
  protocol  = "sqs"
  endpoint  = aws_sqs_queue.this["Events"].arn

  depends_on = [aws_sqs_queue_policy.this]
}
