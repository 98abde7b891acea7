resource "aws_sqs_queue" "dead_letters" {
  for_each = toset(local.dead_letters)

  name                      = "${local.name}-${each.key}DeadLetters"
  sqs_managed_sse_enabled   = true
  max_message_size          = local.messages.maxBytes
  message_retention_seconds = local.messages.deadLetterSeconds
  tags                      = var.tags
}

resource "aws_sqs_queue" "this" {
  for_each = local.queues

  name                       = "${local.name}-${each.key}Queue"
  sqs_managed_sse_enabled    = true
  max_message_size           = local.messages.maxBytes
  visibility_timeout_seconds = each.value.visibilitySeconds
  redrive_policy = jsonencode({
    deadLetterTargetArn = aws_sqs_queue.dead_letters[each.value.deadLetters].arn
    maxReceiveCount     = each.value.maxReceiveCount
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
      # The policy names the rules by prefix, so that it can exist before they send their first event.
      [for source in ["arn:${local.partition}:events:${local.region}:${local.account_id}:rule/${local.rule_prefix}*"] : {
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
