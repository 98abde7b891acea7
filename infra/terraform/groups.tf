# The tag is created before a hook and destroyed after it, because IAM lets the functions answer only a tagged group's hooks.
resource "aws_autoscaling_group_tag" "managed" {
  for_each = var.groups

  autoscaling_group_name = each.value.name

  tag {
    key                 = "offramp/managed"
    value               = var.cluster_name
    propagate_at_launch = each.value.propagate_at_launch
  }
}

# Shadow mode adds no hook, because an unanswered one would hold up each termination.
resource "aws_autoscaling_lifecycle_hook" "this" {
  for_each = merge(
    { for key, group in var.groups : "${key}/offramp-terminate" => { group = key, transition = "TERMINATING" } if group.terminate_hook && !var.shadow },
    { for key, group in var.groups : "${key}/offramp-launch" => { group = key, transition = "LAUNCHING" } if group.launch_hook && !var.shadow },
  )

  name                   = basename(each.key)
  autoscaling_group_name = aws_autoscaling_group_tag.managed[each.value.group].autoscaling_group_name
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_${each.value.transition}"
  # With these two values, an installation that is gone holds an instance for five minutes at most.
  heartbeat_timeout = 300
  default_result    = "CONTINUE"

  # A hook exists only while something answers it: it is made last, and destroyed first.
  depends_on = [aws_lambda_event_source_mapping.this, aws_cloudwatch_event_target.events, aws_cloudwatch_event_target.sweep]
}
