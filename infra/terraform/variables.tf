variable "cluster_name" {
  description = "The EKS cluster, in the provider's account and region."
  type        = string

  validation {
    condition     = can(regex("^[0-9A-Za-z][0-9A-Za-z_-]{0,99}$", var.cluster_name))
    error_message = "cluster_name must be the name of an EKS cluster, not its ARN."
  }
}

variable "partition" {
  description = "The partition of the provider's region, such as aws-us-gov or aws-cn."
  type        = string
  default     = "aws"
  nullable    = false
}

variable "groups" {
  description = "Auto Scaling groups to tag and hook, under keys of your choice that are known at plan time."
  type = map(object({
    name                = string
    terminate_hook      = optional(bool, true)
    launch_hook         = optional(bool, false)
    propagate_at_launch = optional(bool, true)
  }))
  default  = {}
  nullable = false

  validation {
    condition     = alltrue([for group in var.groups : !group.terminate_hook || contains(var.hooks, "offramp-terminate")])
    error_message = "A group gets the hook offramp-terminate, which nothing would answer. Add it to hooks."
  }

  validation {
    condition     = alltrue([for group in var.groups : !group.launch_hook || contains(var.hooks, "offramp-launch")])
    error_message = "A group gets the hook offramp-launch, which nothing would answer. Add it to hooks."
  }
}

variable "package_directory" {
  description = "The directory that holds offramp-intake/bootstrap.zip and its two siblings. By default a release's own zips, or target/lambda in a checkout."
  type        = string
  default     = null
}

variable "architecture" {
  description = "What the zips were built for."
  type        = string
  default     = "x86_64"
  nullable    = false

  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "architecture must be x86_64 or arm64."
  }
}

variable "extra_tags" {
  description = "Further tags that mark this cluster's instances as managed, each key or key=value."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for tag in var.extra_tags : can(regex("^[^,=*?][^,*?]*$", tag))])
    error_message = "extra_tags must list one key or key=value in each item, without wildcards."
  }
}

variable "hooks" {
  description = "The names of the lifecycle hooks to answer."
  type        = list(string)
  default     = ["offramp-terminate", "offramp-launch"]
  nullable    = false

  validation {
    condition     = length(var.hooks) > 0 && alltrue([for hook in var.hooks : can(regex("^[0-9A-Za-z_/-]+$", hook))])
    error_message = "hooks must list one hook name in each item."
  }
}

variable "hook_topic_arns" {
  description = "SNS topics that existing hooks publish to. The events queue subscribes to each."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for arn in var.hook_topic_arns : can(regex("^arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+$", arn))])
    error_message = "hook_topic_arns must list ARNs of standard SNS topics."
  }
}

variable "shadow" {
  description = "The functions log their plans and have no permission to act, and no hook is added."
  type        = bool
  default     = false
  nullable    = false
}

variable "zonal_launch" {
  description = "With false, the functions may not call LaunchInstances, so the group chooses each replacement's zone."
  type        = bool
  default     = true
  nullable    = false
}

variable "node_role_arns" {
  description = "The nodes' IAM roles. Lets LaunchInstances run instances with them, should AWS refuse it otherwise."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for arn in var.node_role_arns : can(regex("^arn:[a-z-]+:iam::[0-9]{12}:role/[0-9A-Za-z/_+=.@-]+$", arn))])
    error_message = "node_role_arns must list ARNs of IAM roles, not of instance profiles, without wildcards."
  }
}

variable "node_group_updates" {
  description = "Lets a Roll start EKS's own update of a managed node group, which cannot be stopped."
  type        = bool
  default     = false
  nullable    = false
}

variable "prometheus_workspace_arns" {
  description = "The Prometheus workspaces that gates may query. By default, all in the provider's account and region."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for arn in var.prometheus_workspace_arns : can(regex("^arn:[a-z-]+:aps:[a-z0-9-]+:[0-9]{12}:workspace/[0-9A-Za-z*-]+$", arn))])
    error_message = "prometheus_workspace_arns must list ARNs of Prometheus workspaces."
  }
}

variable "worker_concurrency" {
  description = "The most workers that run at once. By default there is no cap."
  type        = number
  default     = null

  validation {
    condition     = var.worker_concurrency == null ? true : contains(range(2, 1001), var.worker_concurrency)
    error_message = "worker_concurrency must be a whole number from 2 to 1000."
  }
}

variable "sweeper_memory" {
  description = "The sweeper's memory in MB. More memory also gives it more processor time, for a large cluster."
  type        = number
  default     = 1024
  nullable    = false

  validation {
    condition     = var.sweeper_memory >= 128 && var.sweeper_memory <= 10240 && var.sweeper_memory % 1 == 0
    error_message = "sweeper_memory must be a whole number of MB from 128 to 10240."
  }
}

variable "image_parameters" {
  description = "Your SSM parameters that launch templates name their AMIs by, such as /amis/*."
  type        = string
  default     = null

  validation {
    condition     = var.image_parameters == null || can(regex("^/[A-Za-z0-9_.-][A-Za-z0-9_./*-]*$", var.image_parameters))
    error_message = "image_parameters must be a parameter's path from its first slash, and may end in *."
  }
}

variable "shared_image_parameter_arn" {
  description = "The ARN of an SSM parameter that another account shares, and that launch templates name their AMI by."
  type        = string
  default     = null

  validation {
    condition     = var.shared_image_parameter_arn == null || can(regex("^arn:aws[a-z-]*:ssm:[a-z0-9-]+:[0-9]{12}:parameter/[A-Za-z0-9_./*-]+$", var.shared_image_parameter_arn))
    error_message = "shared_image_parameter_arn must be a parameter's ARN, and may end in *."
  }
}

variable "promote_parameters" {
  description = "The SSM parameters to which a Roll may promote its AMI, such as /amis/production/*."
  type        = string
  default     = null

  validation {
    condition     = var.promote_parameters == null || can(regex("^/[A-Za-z0-9_.-][A-Za-z0-9_./*-]*$", var.promote_parameters))
    error_message = "promote_parameters must be a parameter's path from its first slash, and may end in *."
  }
}

variable "network" {
  description = "Private subnets and security groups for the functions. Needed when the cluster's endpoint is private or restricted by address."
  type        = object({ subnet_ids = list(string), security_group_ids = list(string) })
  default     = null

  validation {
    condition     = try(length(var.network.subnet_ids) > 0 && length(var.network.security_group_ids) > 0, true)
    error_message = "network needs a subnet and a security group. The cluster's own security group will do."
  }
}

variable "notify_topic_arn" {
  description = "An SNS topic for notifications about retirements."
  type        = string
  default     = null

  validation {
    condition     = var.notify_topic_arn == null || can(regex("^arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+$", var.notify_topic_arn))
    error_message = "notify_topic_arn must be the ARN of a standard SNS topic."
  }
}

variable "webhook" {
  description = "The full ARN of the SSM parameter or Secrets Manager secret that holds the URL, and the form of the body: json, slack or template. messages is important (the default for slack) or all."
  type        = object({ url_from = string, format = optional(string), template = optional(string), messages = optional(string) })
  default     = null

  validation {
    condition     = var.webhook == null || can(regex("^arn:[a-z-]+:(ssm:[a-z0-9-]+:[0-9]{12}:parameter/|secretsmanager:[a-z0-9-]+:[0-9]{12}:secret:)[0-9A-Za-z/_+=.@-]+$", var.webhook.url_from))
    error_message = "webhook.url_from must be the ARN of an SSM parameter or of a Secrets Manager secret, not the URL itself."
  }

  validation {
    condition     = try(contains(var.webhook.template == null ? ["json", "slack"] : ["template"], coalesce(var.webhook.format)), true)
    error_message = "webhook.format must be json or slack, or else template together with webhook.template."
  }

  validation {
    condition     = try(contains(["important", "all"], coalesce(var.webhook.messages)), true)
    error_message = "webhook.messages must be important or all."
  }
}

variable "alarm_topic_arn" {
  description = "An SNS topic that hears when an alarm fires and when it clears."
  type        = string
  default     = null

  validation {
    condition     = var.alarm_topic_arn == null || can(regex("^arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+$", var.alarm_topic_arn))
    error_message = "alarm_topic_arn must be the ARN of a standard SNS topic."
  }
}

variable "docs_url" {
  description = "Where your team reads Offramp's docs folder, with no slash at the end. Each alarm links to its runbook there."
  type        = string
  default     = "docs"
  nullable    = false
}

variable "dashboard" {
  description = "Creates a CloudWatch dashboard."
  type        = bool
  default     = false
  nullable    = false
}

variable "log_level" {
  description = "How much the functions log."
  type        = string
  default     = "info"
  nullable    = false

  validation {
    condition     = contains(["error", "warn", "info", "debug"], var.log_level)
    error_message = "log_level must be error, warn, info or debug."
  }
}

variable "log_retention_days" {
  description = "How long logs are kept."
  type        = number
  default     = 30
  nullable    = false

  validation {
    condition     = contains([1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922, 3288, 3653], var.log_retention_days)
    error_message = "log_retention_days must be a period that CloudWatch Logs offers, such as 7, 30, 90 or 365."
  }
}

variable "permissions_boundary_arn" {
  description = "A permissions boundary for both roles."
  type        = string
  default     = null

  validation {
    condition     = var.permissions_boundary_arn == null || can(regex("^arn:[a-z-]+:iam::([0-9]{12}|aws):policy/.+$", var.permissions_boundary_arn))
    error_message = "permissions_boundary_arn must be the ARN of an IAM policy."
  }
}

variable "create_access_entries" {
  description = "With false, you give both roles the Kubernetes group offramp yourself."
  type        = bool
  default     = true
  nullable    = false
}

variable "tags" {
  description = "Tags for the resources that the module creates."
  type        = map(string)
  default     = {}
  nullable    = false
}
