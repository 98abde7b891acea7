# stack.tf holds the sizes, rules, IAM statements, alarms and graphs. The other files make resources from them.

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
  partition  = data.aws_partition.this.partition
  region     = data.aws_region.this.region
  account_id = data.aws_caller_identity.this.account_id

  # A role's name has room for 64 characters, the region's included.
  name = "offramp-${length(var.cluster_name) <= 32 ? var.cluster_name : "${substr(var.cluster_name, 0, 23)}-${substr(sha256(var.cluster_name), 0, 8)}"}"
  # A cluster's name cannot hold a dot, so no other installation's rules have this prefix.
  rule_prefix = "${local.name}."
}
