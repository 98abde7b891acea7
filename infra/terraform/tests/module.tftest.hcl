mock_provider "aws" {
  mock_data "aws_region" { defaults = { region = "eu-west-1" } }
  mock_data "aws_partition" { defaults = { partition = "aws" } }
  mock_data "aws_caller_identity" { defaults = { account_id = "111122223333" } }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::111122223333:role/made-up" } }
  mock_resource "aws_sqs_queue" { defaults = { arn = "arn:aws:sqs:eu-west-1:111122223333:made-up" } }
  mock_resource "aws_lambda_function" { defaults = { arn = "arn:aws:lambda:eu-west-1:111122223333:function:made-up" } }
  mock_resource "aws_cloudwatch_event_rule" { defaults = { arn = "arn:aws:events:eu-west-1:111122223333:rule/made-up" } }
}

# The runner gives package_directory.
variables {
  cluster_name = "demo"
  groups = {
    workers = { name = "workers-2026", launch_hook = true }
    system  = { name = "eks-system", terminate_hook = false }
  }
}

run "both_roles_enter_the_cluster_and_each_group_gets_its_tag_and_hooks" {
  assert {
    condition     = [for entry in aws_eks_access_entry.this : "${entry.cluster_name} ${one(entry.kubernetes_groups)}"] == ["demo offramp", "demo offramp"]
    error_message = "Each role needs an access entry in the group offramp."
  }

  assert {
    condition     = [for group in aws_autoscaling_group_tag.managed : "${group.autoscaling_group_name} ${group.tag[0].value}"] == ["eks-system demo", "workers-2026 demo"]
    error_message = "Each group needs the cluster's tag."
  }

  assert {
    condition = [for hook in aws_autoscaling_lifecycle_hook.this : "${hook.autoscaling_group_name} ${hook.name} ${hook.lifecycle_transition}"] == [
      "workers-2026 offramp-launch autoscaling:EC2_INSTANCE_LAUNCHING",
      "workers-2026 offramp-terminate autoscaling:EC2_INSTANCE_TERMINATING",
    ]
    error_message = "Only the hooks that were asked for may be added."
  }
}

run "shadow_mode_tags_and_adds_no_hook" {
  command = plan

  variables {
    shadow = true
  }

  assert {
    condition     = length(aws_autoscaling_lifecycle_hook.this) == 0 && length(aws_autoscaling_group_tag.managed) == 2
    error_message = "Nothing would answer a hook in shadow mode."
  }
}

run "a_region_of_another_partition_is_named" {
  command = plan

  variables {
    partition = "aws-us-gov"
  }

  expect_failures = [data.aws_partition.this]
}

run "the_queues_are_read_where_lambda_lacks_the_recursion_setting" {
  command = plan

  override_data {
    target = data.aws_partition.this
    values = { partition = "aws-us-gov" }
  }

  variables {
    partition = "aws-us-gov"
  }

  assert {
    condition     = length(aws_lambda_function_recursion_config.this) == 0 && length(aws_lambda_event_source_mapping.this) == 3
    error_message = "GovCloud refuses the setting."
  }
}

run "the_longest_cluster_name_fits" {
  command = plan

  variables {
    cluster_name = join("", [for place in range(100) : "n"])
  }

  assert {
    condition     = alltrue([for it in concat(values(aws_iam_role.this), values(aws_cloudwatch_event_rule.events)) : length(it.name) <= 64])
    error_message = "AWS allows 64 characters."
  }
}

run "values_that_cannot_work_are_refused" {
  command = plan

  variables {
    cluster_name       = "arn:aws:eks:eu-west-1:111122223333:cluster/demo"
    extra_tags         = ["team=*"]
    hooks              = ["drain"]
    network            = { subnet_ids = ["subnet-0aaa"], security_group_ids = [] }
    notify_topic_arn   = "arn:aws:sns:eu-west-1:111122223333:ordered.fifo"
    webhook            = { url_from = "https://hooks.example/secret" }
    log_retention_days = 31

    node_role_arns            = ["arn:aws:iam::111122223333:role/*"]
    prometheus_workspace_arns = ["ws-0a1b"]
    worker_concurrency        = 1
    sweeper_memory            = 2
  }

  expect_failures = [
    var.cluster_name, var.extra_tags, var.groups, var.network, var.notify_topic_arn, var.webhook, var.log_retention_days,
    var.node_role_arns, var.prometheus_workspace_arns, var.worker_concurrency, var.sweeper_memory,
  ]
}

run "a_template_format_needs_a_template" {
  command = plan

  variables {
    webhook = { url_from = "arn:aws:ssm:eu-west-1:111122223333:parameter/hook", format = "template" }
  }

  expect_failures = [var.webhook]
}

run "a_missing_zip_is_named" {
  command = plan

  variables {
    package_directory = "nowhere"
  }

  expect_failures = [aws_lambda_function.this]
}
