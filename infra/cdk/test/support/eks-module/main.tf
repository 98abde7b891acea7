# Stands in for version 21 of terraform-aws-modules/eks, with those of its defaults that the example must overrule.

variable "name" { type = string }
variable "kubernetes_version" { type = string }
variable "vpc_id" { type = string }
variable "subnet_ids" { type = list(string) }
variable "enable_cluster_creator_admin_permissions" { type = bool }
variable "endpoint_public_access" { default = false }
variable "endpoint_public_access_cidrs" { default = ["0.0.0.0/0"] }
variable "eks_managed_node_groups" { type = any }

variable "addons" {
  type    = map(object({ before_compute = optional(bool, false) }))
  default = {}
}

variable "self_managed_node_groups" {
  type = map(object({
    tags                   = optional(map(string), {})
    autoscaling_group_tags = optional(map(string), {})
    instance_refresh       = optional(map(string), { strategy = "Rolling" })
  }))
}

resource "aws_iam_role" "any" {
  assume_role_policy = "{}"
}

resource "aws_eks_cluster" "this" {
  name     = var.name
  role_arn = aws_iam_role.any.arn

  vpc_config {
    subnet_ids             = var.subnet_ids
    endpoint_public_access = var.endpoint_public_access
    public_access_cidrs    = var.endpoint_public_access_cidrs
  }
}

resource "aws_eks_addon" "before_compute" {
  for_each     = { for name, addon in var.addons : name => addon if addon.before_compute }
  cluster_name = var.name
  addon_name   = each.key
}

# These wait for the node groups, which in turn wait for a CNI.
resource "aws_eks_addon" "this" {
  for_each     = { for name, addon in var.addons : name => addon if !addon.before_compute }
  cluster_name = var.name
  addon_name   = each.key
}

resource "aws_autoscaling_group" "this" {
  for_each             = var.self_managed_node_groups
  min_size             = 1
  max_size             = 3
  launch_configuration = "made-up"

  dynamic "instance_refresh" {
    for_each = values(each.value.instance_refresh)
    content { strategy = instance_refresh.value }
  }

  dynamic "tag" {
    for_each = merge(each.value.tags, each.value.autoscaling_group_tags)
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = !contains(keys(each.value.autoscaling_group_tags), tag.key)
    }
  }
}

# All but the cluster's name are unknown until the apply.
output "cluster_name" { value = aws_eks_cluster.this.name }
output "cluster_primary_security_group_id" { value = aws_eks_cluster.this.vpc_config[0].cluster_security_group_id }

output "eks_managed_node_groups" {
  value = {
    for key in keys(var.eks_managed_node_groups) :
    key => { node_group_autoscaling_group_names = [aws_eks_cluster.this.id], iam_role_arn = aws_iam_role.any.arn }
  }
}

output "self_managed_node_groups" {
  value = {
    for key, group in aws_autoscaling_group.this :
    key => { autoscaling_group_name = group.name, iam_role_arn = aws_iam_role.any.arn }
  }
}
