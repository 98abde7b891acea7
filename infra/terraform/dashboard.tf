resource "aws_cloudwatch_dashboard" "this" {
  count = var.dashboard ? 1 : 0

  # A dashboard's name must be unique across regions.
  dashboard_name = "offramp-${var.cluster_name}-${local.region}"
  dashboard_body = jsonencode({ widgets = local.widgets })
}
