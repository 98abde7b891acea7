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

variable "admin_cidrs" {
  description = "The public address ranges from which you run kubectl and offramp."
  type        = list(string)

  validation {
    condition     = length(var.admin_cidrs) > 0
    error_message = "admin_cidrs needs a range, such as 203.0.113.7/32. With none, EKS admits every address."
  }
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

  # The functions use the private endpoint, which is on by default.
  endpoint_public_access       = true
  endpoint_public_access_cidrs = var.admin_cidrs

  # The module installs none by itself, and no node becomes Ready without a CNI.
  addons = {
    vpc-cni    = { before_compute = true }
    kube-proxy = {}
    coredns    = {}
  }

  eks_managed_node_groups = {
    system = {
      instance_types = ["m7i.large"]
      # Otherwise any apply after an AMI release has EKS replace these nodes.
      use_latest_ami_release_version = false
    }
  }

  self_managed_node_groups = {
    workers = {
      instance_type = "m7i.large"
      # Terraform owns this group, and would remove a tag that its own definition lacks.
      # The module passes these on to the instances, unlike autoscaling_group_tags.
      tags = { "offramp/managed" = local.cluster_name }
      # A new AMI waits for a Roll. The module's default would replace the nodes at once, a third at a time.
      instance_refresh = {}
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

  node_role_arns = [
    module.eks.eks_managed_node_groups["system"].iam_role_arn,
    module.eks.self_managed_node_groups["workers"].iam_role_arn,
  ]

  groups = {
    # EKS drains its own nodes on a scale-in.
    system  = { name = module.eks.eks_managed_node_groups["system"].node_group_autoscaling_group_names[0], terminate_hook = false }
    workers = { name = module.eks.self_managed_node_groups["workers"].autoscaling_group_name }
  }
}
