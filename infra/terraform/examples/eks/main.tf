# Offramp beside terraform-aws-modules/eks, with one managed and one self-managed node group.

terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = { source = "hashicorp/aws", version = "~> 6.0" }
  }
}

variable "vpc_id" {
  description = "The cluster's VPC."
  type        = string
}

variable "subnet_ids" {
  description = "Private subnets with a NAT gateway."
  type        = list(string)
}

locals {
  cluster_name = "demo"
}

module "eks" {
  source  = "terraform-aws-modules/eks/aws"
  version = "~> 21.0"

  name                                     = local.cluster_name
  kubernetes_version                       = "1.34"
  vpc_id                                   = var.vpc_id
  subnet_ids                               = var.subnet_ids
  enable_cluster_creator_admin_permissions = true

  eks_managed_node_groups = {
    system = { instance_types = ["m7i.large"] }
  }

  self_managed_node_groups = {
    workers = {
      instance_type = "m7i.large"
      # Terraform owns this group, and would remove a tag that its own definition lacks.
      autoscaling_group_tags = { "offramp/managed" = local.cluster_name }
    }
  }
}

module "offramp" {
  source = "../.."

  cluster_name = module.eks.cluster_name
  network = {
    subnet_ids         = var.subnet_ids
    security_group_ids = [module.eks.cluster_primary_security_group_id]
  }

  groups = {
    # EKS drains its own nodes on a scale-in.
    system = { name = module.eks.eks_managed_node_groups["system"].node_group_autoscaling_group_names[0], terminate_hook = false }
    # The module sets autoscaling_group_tags without passing them on, and both must agree.
    workers = { name = module.eks.self_managed_node_groups["workers"].autoscaling_group_name, propagate_at_launch = false }
  }
}
