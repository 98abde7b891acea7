resource "aws_iam_role" "this" {
  for_each = local.roles

  # A role's name must be unique across regions.
  name                 = "${local.name}-${local.region}-${each.key}"
  description          = each.value
  permissions_boundary = var.permissions_boundary_arn
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "lambda.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
  tags = var.tags
}

resource "aws_iam_role_policy" "this" {
  for_each = local.roles

  name = "offramp"
  role = aws_iam_role.this[each.key].name
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for statement in local.statements[each.key] : statement if statement != null]
  })
}

resource "aws_iam_policy" "extra_tags" {
  count = !var.shadow && length(var.extra_tags) > 0 ? 1 : 0

  name        = "${local.name}-${local.region}-ExtraTags"
  description = local.extra_tags_policy.description
  policy      = jsonencode({ Version = "2012-10-17", Statement = local.extra_tags_policy.statements })
  tags        = var.tags
}

resource "aws_iam_role_policy_attachment" "extra_tags" {
  count = length(aws_iam_policy.extra_tags)

  role       = aws_iam_role.this["Drain"].name
  policy_arn = aws_iam_policy.extra_tags[0].arn
}

# `offramp manifest` and the chart bind this Kubernetes group to their RBAC.
resource "aws_eks_access_entry" "this" {
  for_each = var.create_access_entries ? local.roles : {}

  cluster_name      = var.cluster_name
  principal_arn     = aws_iam_role.this[each.key].arn
  type              = "STANDARD"
  kubernetes_groups = ["offramp"]
  tags              = var.tags
}
