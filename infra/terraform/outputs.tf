output "events_queue_arn" {
  description = "The target for a hook that sends straight to SQS."
  value       = aws_sqs_queue.this["Events"].arn
}

output "events_queue_url" {
  description = "The queue that intake reads."
  value       = aws_sqs_queue.this["Events"].url
}

output "events_dead_letters_url" {
  description = "Events that could not be delivered or handled."
  value       = aws_sqs_queue.dead_letters["Events"].url
}

output "wake_dead_letters_url" {
  description = "Wake-ups that could not be handled."
  value       = aws_sqs_queue.dead_letters["Wake"].url
}

output "drain_role_arn" {
  description = "The role of intake and worker."
  value       = aws_iam_role.this["Drain"].arn
}

output "sweep_role_arn" {
  description = "The sweeper's role, to name in a KMS key's policy."
  value       = aws_iam_role.this["Sweep"].arn
}
