locals {
  is_release = fileexists("${path.module}/lambda/${var.architecture}/offramp-intake/bootstrap.zip")
  package_directory = coalesce(
    var.package_directory,
    local.is_release ? "${path.module}/lambda/${var.architecture}" : "${path.module}/../../target/lambda",
  )
  zips = { for name in keys(local.functions) : name => "${local.package_directory}/offramp-${lower(name)}/bootstrap.zip" }

  settings = {
    OFFRAMP_CLUSTER         = var.cluster_name
    OFFRAMP_WAKE_QUEUE_URL  = aws_sqs_queue.this["Wake"].url
    OFFRAMP_SWEEP_QUEUE_URL = aws_sqs_queue.this["Sweep"].url
    OFFRAMP_EXTRA_TAGS      = join(",", var.extra_tags)
    OFFRAMP_HOOKS           = join(",", var.hooks)
    OFFRAMP_SHADOW          = tostring(var.shadow)
    OFFRAMP_LOG_LEVEL       = var.log_level
  }

  webhook_url_from       = try(var.webhook.url_from, "")
  webhook_template       = try(coalesce(var.webhook.template), "")
  webhook_format         = try(coalesce(var.webhook.format), local.webhook_template == "" ? "json" : "template")
  webhook_messages       = try(coalesce(var.webhook.messages), "")
  with_webhook_parameter = can(regex("^arn:[^:]+:ssm:", local.webhook_url_from))
  with_webhook_secret    = can(regex("^arn:[^:]+:secretsmanager:", local.webhook_url_from))
}

resource "aws_cloudwatch_log_group" "this" {
  name              = "/offramp/${var.cluster_name}"
  retention_in_days = var.log_retention_days
  tags              = var.tags
}

resource "aws_lambda_function" "this" {
  for_each = local.functions

  function_name    = "${local.name}-${each.key}"
  description      = each.value.description
  role             = aws_iam_role.this[each.value.role].arn
  runtime          = "provided.al2023"
  handler          = "bootstrap"
  architectures    = [var.architecture]
  memory_size      = each.value.memoryMb
  timeout          = each.value.timeoutSeconds
  filename         = local.zips[each.key]
  source_code_hash = try(filebase64sha256(local.zips[each.key]), null)
  tags             = var.tags

  environment {
    variables = {
      for name, value in merge(
        local.settings,
        { OFFRAMP_FUNCTION = lower(each.key) },
        each.value.environment,
      ) : name => value if value != null && value != ""
    }
  }

  logging_config {
    log_format = "Text"
    log_group  = aws_cloudwatch_log_group.this.name
  }

  dynamic "vpc_config" {
    for_each = var.network[*]

    content {
      subnet_ids         = vpc_config.value.subnet_ids
      security_group_ids = vpc_config.value.security_group_ids
    }
  }

  lifecycle {
    precondition {
      condition     = fileexists(local.zips[each.key])
      error_message = "${local.zips[each.key]} is missing. Use the release's module for this architecture, run \"make package\", or set package_directory."
    }
  }

  # Lambda needs the policy to remove its network interfaces, so on destroy the functions go first.
  depends_on = [aws_iam_role_policy.this, aws_iam_role_policy_attachment.extra_tags, aws_eks_access_entry.this]
}

# A long drain is a chain of wake-ups, which Lambda would otherwise cut at about 16.
# Other partitions have neither the limit nor the setting.
resource "aws_lambda_function_recursion_config" "this" {
  for_each = { for name, function in local.functions : name => function if var.partition == "aws" }

  function_name  = aws_lambda_function.this[each.key].function_name
  recursive_loop = "Allow"
}

# There is no batching window, because on a quiet queue any window can add 20 s.
resource "aws_lambda_event_source_mapping" "this" {
  for_each = { for name, function in local.functions : name => function if name == "Intake" || !var.shadow }

  function_name           = aws_lambda_function.this[each.key].function_name
  event_source_arn        = aws_sqs_queue.this[each.value.queue].arn
  batch_size              = local.messages.batchSize
  function_response_types = ["ReportBatchItemFailures"]
  tags                    = var.tags

  dynamic "scaling_config" {
    for_each = each.value.concurrency[*]

    content {
      maximum_concurrency = scaling_config.value
    }
  }

  depends_on = [aws_lambda_function_recursion_config.this]
}
