# infra/sam and infra/cdk build the same resources, and a test holds the three equal: change all.

data "aws_caller_identity" "this" {}
data "aws_region" "this" {}

# This cannot decide which resources exist: a caller's depends_on leaves it unknown until the apply.
data "aws_partition" "this" {
  lifecycle {
    postcondition {
      condition     = self.partition == var.partition
      error_message = "The provider's region is in another partition. Give the module partition = \"${self.partition}\"."
    }
  }
}

locals {
  region = data.aws_region.this.region
  # A role's name has room for 64 characters, the region's included.
  name = "offramp-${length(var.cluster_name) <= 32 ? var.cluster_name : "${substr(var.cluster_name, 0, 23)}-${substr(sha256(var.cluster_name), 0, 8)}"}"
  # A dot is in no cluster's name, so this is the prefix of no other installation's rules.
  rule_prefix = "${local.name}."

  arn = {
    for service in ["aps", "autoscaling", "ec2", "eks", "events", "ssm"] :
    service => "arn:${data.aws_partition.this.partition}:${service}:${local.region}:${data.aws_caller_identity.this.account_id}"
  }
}
