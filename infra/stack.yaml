# What the SAM template, the CDK construct and the Terraform module have in common. After an edit, run `make stacks`.
#
#   ${Name}            A stack parameter, a resource or one of AWS's values, written as in CloudFormation's Fn::Sub
#   ${Name[*]}         A parameter that is a list
#   when: [A, not B]   Only if the parameter A is set (true, or not empty) and B is not
#   note:              A reason, which becomes a comment in the template and the module
#
# The parameter ImageParameters is the variable image_parameters and the prop imageParameters. A name that is no
# parameter of a stack, such as WebhookSecret, is defined there: as the condition WithWebhookSecret, the local
# with_webhook_secret, or one of the construct's `parameters`.
#
# Keys such as Intake and Health are part of the names of deployed resources, so renaming one replaces the resource.

# A failed message comes back after its visibility timeout. That must outlast the function's
# timeout, and leave a second try within a spot notice's two minutes.
queues:
  Events: { visibilitySeconds: 30, deadLetters: Events }
  Wake: { visibilitySeconds: 70, deadLetters: Wake }
  Sweep:
    note: Admissions and notifications that should not wait for the next sweep.
    visibilitySeconds: 70
    deadLetters: Wake

messages:
  maxBytes: 262144
  batchSize: 10
  retrySeconds: 900
  deadLetterSeconds: 1209600

functions:
  Intake:
    description: Offramp intake, which stores notices and starts drains
    role: Drain
    queue: Events
    memoryMb: 512
    timeoutSeconds: 20
  Worker:
    description: Offramp worker, which carries each retirement to its end
    role: Drain
    queue: Wake
    memoryMb: 512
    timeoutSeconds: 60
    concurrency: ${WorkerConcurrency}
  Sweeper:
    note: A sweep may parse every pod of the cluster, and Lambda gives processor time in proportion to memory.
    description: Offramp sweeper, which looks over the fleet each minute
    role: Sweep
    queue: Sweep
    memoryMb: ${SweeperMemory}
    timeoutSeconds: 55
    # Admissions run one at a time, so more sweepers would only wait.
    concurrency: 2
    environment:
      OFFRAMP_NODE_GROUP_UPDATES: ${NodeGroupUpdates}
      OFFRAMP_NOTIFY_TOPIC_ARN: ${NotifyTopicArn}
      OFFRAMP_WEBHOOK_URL_FROM: ${WebhookUrlFrom}
      OFFRAMP_WEBHOOK_FORMAT: ${WebhookFormat}
      OFFRAMP_WEBHOOK_TEMPLATE: ${WebhookTemplate}
      OFFRAMP_WEBHOOK_MESSAGES: ${WebhookMessages}

# Each rule sends to the events queue.
rules:
  Interruption:
    note: EC2's events name no cluster, so intake drops those of other instances.
    description: Offramp, interruptions and rebalance recommendations
    pattern:
      source: [aws.ec2]
      detail-type:
        - EC2 Spot Instance Interruption Warning
        - EC2 Capacity Reservation Instance Interruption Warning
        - EC2 Instance Rebalance Recommendation
  StateChange:
    description: Offramp, instances that stop or terminate
    pattern:
      source: [aws.ec2]
      detail-type: [EC2 Instance State-change Notification]
      detail:
        state: [stopping, stopped, shutting-down, terminated]
  Health:
    description: Offramp, scheduled changes and degraded hardware
    pattern:
      source: [aws.health]
      detail-type: [AWS Health Event]
      detail:
        service: [EC2]
        eventTypeCategory: [scheduledChange, issue]
        eventScopeCode: [{ anything-but: [PUBLIC] }, { exists: false }]
        eventRegion: ["${AWS::Region}", { exists: false }]
  Lifecycle:
    description: Offramp, lifecycle hooks
    pattern:
      source: [aws.autoscaling]
      detail-type: [EC2 Instance-terminate Lifecycle Action, EC2 Instance-launch Lifecycle Action]
      detail:
        LifecycleHookName: ${Hooks[*]}
  Canary:
    note: The canary also keeps functions in a VPC from going inactive.
    description: Offramp, canary
    schedule: rate(5 minutes)
    input: { offramp: canary }

# Each statement allows. Most Describe calls cannot be limited to a resource.
roles:
  Drain:
    description: Offramp intake and worker
    statements:
      - &log
        Sid: Log
        Action: [logs:CreateLogStream, logs:PutLogEvents]
        Resource: ${Logs.Arn}
      - &joinVpc
        Sid: JoinVpc
        when: [Network]
        note: Only Lambda's own calls lack lambda:SourceFunctionArn, so the code cannot use these actions.
        Action:
          - ec2:AssignPrivateIpAddresses
          - ec2:CreateNetworkInterface
          - ec2:DeleteNetworkInterface
          - ec2:DescribeNetworkInterfaces
          - ec2:DescribeSubnets
          - ec2:UnassignPrivateIpAddresses
        Resource: "*"
        Condition:
          "Null": { lambda:SourceFunctionArn: "true" }
      - &findCluster
        Sid: FindCluster
        Action: eks:DescribeCluster
        Resource: arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}
      - Sid: ReadFleet
        Action:
          - autoscaling:DescribeAutoScalingGroups
          - autoscaling:DescribeAutoScalingInstances
          - autoscaling:DescribeLifecycleHooks
          - autoscaling:DescribeScalingActivities
          - ec2:DescribeInstances
          - ec2:DescribeInstanceStatus
          - elasticloadbalancing:DescribeInstanceHealth
          - elasticloadbalancing:DescribeLoadBalancers
          - elasticloadbalancing:DescribeTargetGroups
          - elasticloadbalancing:DescribeTargetHealth
        Resource: "*"
      - Sid: ReadAlarms
        note: A retirement reads the gates again before its first eviction.
        Action: cloudwatch:DescribeAlarms
        Resource: "*"
      - &queryNamedWorkspaces
        Sid: QueryPrometheus
        when: [PrometheusWorkspaceArns]
        Action: aps:QueryMetrics
        Resource: ${PrometheusWorkspaceArns[*]}
      - &queryLocalWorkspaces
        Sid: QueryPrometheus
        when: [not PrometheusWorkspaceArns]
        Action: aps:QueryMetrics
        Resource: arn:${AWS::Partition}:aps:${AWS::Region}:${AWS::AccountId}:workspace/*
      - Sid: ReceiveEvents
        Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
        Resource: ${EventsQueue.Arn}
      - Sid: SendAndReceiveWakeUps
        when: [not Shadow]
        Action: &sendAndReceive [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
        Resource: ${WakeQueue.Arn}
      - Sid: AskSweeper
        when: [not Shadow]
        Action: sqs:SendMessage
        Resource: ${SweepQueue.Arn}
      - Sid: ChangeManagedGroups
        when: [not Shadow]
        Action: &changeGroup
          - autoscaling:CompleteLifecycleAction
          - autoscaling:RecordLifecycleActionHeartbeat
          - autoscaling:SetDesiredCapacity
          - autoscaling:TerminateInstanceInAutoScalingGroup
          - autoscaling:UpdateAutoScalingGroup
        Resource: &anyGroup arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*
        Condition: &isManaged
          StringEquals: &managedTag { aws:ResourceTag/offramp/managed: "${ClusterName}" }
      - Sid: ChangeManagedInstances
        when: [not Shadow]
        Action: &changeInstance [ec2:RebootInstances, ec2:TerminateInstances]
        Resource: &anyInstance arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
        Condition: *isManaged
      - Sid: LaunchInManagedGroups
        when: [not Shadow, ZonalLaunch]
        Action: autoscaling:LaunchInstances
        Resource: *anyGroup
        Condition: *isManaged
      - Sid: LetLaunchInstancesRun
        when: [not Shadow, ZonalLaunch]
        note: LaunchInstances needs these of its caller. No tag can limit a fleet, so the role may not create one directly.
        Action: [ec2:CreateFleet, ec2:DescribeLaunchTemplateVersions]
        Resource: "*"
        Condition: &throughService
          Bool: { aws:ViaAWSService: "true" }
          StringEquals: { aws:RequestedRegion: "${AWS::Region}" }
      - Sid: RunNodes
        when: [not Shadow, ZonalLaunch, NodeRoleArns]
        note: EC2 checks this statement and the next four if the fleet runs with the caller's permissions.
        Action: ec2:RunInstances
        Resource: "*"
        Condition: *throughService
      - Sid: TagNewNodes
        when: [not Shadow, ZonalLaunch, NodeRoleArns]
        Action: ec2:CreateTags
        Resource: "*"
        Condition:
          StringEquals: { ec2:CreateAction: [CreateFleet, RunInstances] }
      - Sid: PassNodeRoles
        when: [not Shadow, ZonalLaunch, NodeRoleArns]
        Action: iam:PassRole
        Resource: ${NodeRoleArns[*]}
        Condition:
          StringEquals: { iam:PassedToService: [ec2.amazonaws.com, ec2.amazonaws.com.cn] }
      - Sid: ResolvePublicImages
        when: [not Shadow, ZonalLaunch, NodeRoleArns]
        Action: ssm:GetParameters
        Resource: &publicImages arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
      - Sid: ResolveOwnImages
        when: [not Shadow, ZonalLaunch, NodeRoleArns, ImageParameters]
        Action: ssm:GetParameters
        Resource: &ownImages arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${ImageParameters}
      - Sid: ResolveSharedImages
        when: [not Shadow, ZonalLaunch, NodeRoleArns, SharedImageParameterArn]
        Action: ssm:GetParameters
        Resource: ${SharedImageParameterArn}
  Sweep:
    description: Offramp sweeper
    statements:
      - *log
      - *joinVpc
      - *findCluster
      - Sid: ReadFleet
        Action:
          - autoscaling:DescribeAutoScalingGroups
          - autoscaling:DescribeAutoScalingInstances
          - autoscaling:DescribeInstanceRefreshes
          - autoscaling:DescribeLifecycleHooks
          - ec2:DescribeInstances
          - ec2:DescribeInstanceStatus
          - ec2:DescribeLaunchTemplates
          - ec2:DescribeLaunchTemplateVersions
        Resource: "*"
      - Sid: ReadSignals
        note: Reading composite alarms and listing ARC's resources cannot be limited to a resource.
        Action: [arc-zonal-shift:ListManagedResources, cloudwatch:DescribeAlarms]
        Resource: "*"
      - *queryNamedWorkspaces
      - *queryLocalWorkspaces
      - Sid: ResolvePublicImages
        note: EC2 needs this of a caller that asks it to resolve a launch template's `resolve:ssm:` AMI.
        Action: ssm:GetParameters
        Resource: *publicImages
      - Sid: ResolveOwnImages
        when: [ImageParameters]
        Action: ssm:GetParameters
        Resource: *ownImages
      - Sid: ResolveSharedImages
        when: [SharedImageParameterArn]
        Action: ssm:GetParameters
        Resource: ${SharedImageParameterArn}
      - Sid: PromoteImages
        when: [not Shadow, PromoteParameters]
        Action: ssm:PutParameter
        Resource: arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${PromoteParameters}
      - Sid: ValidatePromotedImages
        note: Parameter Store looks up an AMI as its caller before it stores the id.
        when: [not Shadow, PromoteParameters]
        Action: ec2:DescribeImages
        Resource: "*"
      - Sid: ReadNodeGroups
        Action: eks:DescribeNodegroup
        Resource: &nodeGroups arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/${ClusterName}/*/*
      - Sid: UpdateNodeGroups
        when: [not Shadow, NodeGroupUpdates]
        note: Offramp's tag is on the Auto Scaling group and not on the node group, so only the code can check it.
        Action: [eks:DescribeUpdate, eks:UpdateNodegroupVersion]
        Resource: *nodeGroups
      - Sid: LetEksUseTemplates
        when: [not Shadow, NodeGroupUpdates]
        note: EKS checks this statement and the next on whoever updates a group that has a launch template.
        Action: ec2:RunInstances
        Resource: "*"
        Condition: *throughService
      - Sid: LetTemplatesTag
        when: [not Shadow, NodeGroupUpdates]
        Action: ec2:CreateTags
        Resource: "*"
        Condition:
          StringEquals: { ec2:CreateAction: RunInstances }
      - Sid: SendWakeUps
        when: [not Shadow]
        Action: sqs:SendMessage
        Resource: ${WakeQueue.Arn}
      - Sid: SendAndReceiveSweepRequests
        when: [not Shadow]
        Action: *sendAndReceive
        Resource: ${SweepQueue.Arn}
      - Sid: Notify
        when: [not Shadow, NotifyTopicArn]
        Action: sns:Publish
        Resource: ${NotifyTopicArn}
      - Sid: ReadWebhookParameter
        when: [WebhookParameter]
        Action: ssm:GetParameter
        Resource: ${WebhookUrlFrom}
      - Sid: ReadWebhookSecret
        when: [WebhookSecret]
        Action: secretsmanager:GetSecretValue
        Resource: ${WebhookUrlFrom}

# The drain role also gets this policy with ExtraTags, except in shadow mode.
extraTagsPolicy:
  note: An extra tag may be on instances only, or in every cluster. So IAM checks the cluster's tags, and the functions check the extra one.
  description: Offramp, changes to groups and instances that carry the cluster's own tag
  statements:
    - Action: *changeGroup
      Resource: *anyGroup
      Condition: &hasKubernetesTag
        "Null": { "aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "false" }
        StringEqualsIfExists: *managedTag
    - Action: *changeGroup
      Resource: *anyGroup
      Condition: &hasEksTag
        StringEquals: { aws:ResourceTag/eks:cluster-name: "${ClusterName}" }
        StringEqualsIfExists: *managedTag
    - { Action: *changeInstance, Resource: *anyInstance, Condition: *hasKubernetesTag }
    - { Action: *changeInstance, Resource: *anyInstance, Condition: *hasEksTag }
    - Action: *changeInstance
      Resource: *anyInstance
      Condition:
        StringEquals: { aws:ResourceTag/aws:eks:cluster-name: "${ClusterName}" }
        StringEqualsIfExists: *managedTag
    - Action: *changeInstance
      Resource: *anyInstance
      Condition:
        StringEquals: { aws:ResourceTag/eks:eks-cluster-name: "${ClusterName}" }
        StringEqualsIfExists: *managedTag

# An alarm's kind is one of these. Each alarm needs a runbook in docs/alarms.md, in the same order.
#   count     Fires when something happened
#   gauge     Fires on a sweep's reading, and keeps its state while no sweep reports
#   silence   Fires when something regular has stopped
alarms:
  DeadLetters:
    meaning: Offramp could not handle an event, which now lies in a dead-letter queue. Read it there, and see whether its node needs a drain.
    kind: count
    metric: { namespace: AWS/SQS, name: ApproximateNumberOfMessagesVisible, statistic: Maximum, seconds: 300 }
    sumOver:
      events: { QueueName: "${EventsDeadLetters.QueueName}" }
      wake: { QueueName: "${WakeDeadLetters.QueueName}" }
  FunctionErrors:
    meaning: One of Offramp's Lambda functions has been crashing or timing out for 10 minutes. Run `offramp doctor --cluster ${ClusterName}`.
    kind: count
    metric: { namespace: AWS/Lambda, name: Errors, statistic: Sum, seconds: 300 }
    periods: 2
    sumOver:
      intake: { FunctionName: "${Intake}" }
      worker: { FunctionName: "${Worker}" }
      sweeper: { FunctionName: "${Sweeper}" }
  SilentCanary:
    meaning: No test event has reached Offramp for 15 minutes, so spot interruptions and scale-ins may go undrained. Run `offramp doctor --cluster ${ClusterName}`.
    kind: silence
    metric: { name: Canary, statistic: Sum, seconds: 300 }
    periods: 3
  SilentSweeper:
    meaning: Offramp's check of the fleet, due each minute, has not finished for 10 minutes, so repairs, Rolls and notifications have stopped. Run `offramp doctor --cluster ${ClusterName}`.
    kind: silence
    metric: { name: ClusterUnreachable, statistic: SampleCount, seconds: 300 }
    periods: 2
  ClusterUnreachable:
    meaning: Offramp has not reached the Kubernetes API for 5 minutes, so it can drain no node. Run `offramp doctor --cluster ${ClusterName}`.
    kind: gauge
    metric: { name: ClusterUnreachable, statistic: Minimum, seconds: 60 }
    periods: 5
  StuckDrain:
    meaning: A drain has been blocked for 15 minutes. `offramp status` names the pod and the fix.
    kind: gauge
    metric: { name: StuckDrains, statistic: Maximum, seconds: 60 }
  UnrepairedNode:
    meaning: An unhealthy node has been due for repair for 30 minutes, and nothing is repairing it. `offramp status` says why.
    kind: gauge
    metric: { name: UnrepairedNodes, statistic: Maximum, seconds: 60 }
  UndrainedTermination:
    meaning: An instance went down with pods still on it. `offramp history` names them.
    kind: count
    metric: { name: UndrainedTerminations, statistic: Sum, seconds: 300 }
  ForcedTermination:
    meaning: An instance was terminated after pods were stopped by force, or a local volume was lost with it. `offramp history` names them.
    kind: count
    metric: { name: ForcedTerminations, statistic: Sum, seconds: 300 }
  UnreadableObject:
    meaning: Offramp cannot read a Retirement or Roll, so the work on it has stopped. `offramp status` names it and the fix.
    kind: gauge
    metric: { name: UnreadableObjects, statistic: Maximum, seconds: 60 }
  BrakeTripped:
    meaning: Offramp has stopped repairs, because too many nodes are unhealthy or new ones fail to join. `offramp status` says which.
    kind: gauge
    metric: { name: BrakesTripped, statistic: Maximum, seconds: 60 }
  NotificationFailures:
    meaning: Offramp could not deliver a notification. The sweeper's log has its text and the reason.
    kind: count
    metric: { name: NotificationFailures, statistic: Sum, seconds: 900 }

# A bare name is one of Offramp's metrics for this cluster. A list is a line in CloudWatch's own form.
graphs:
  - title: Retirements by cause and outcome
    stat: Sum
    metrics:
      - - id: retirements
          expression: SEARCH('{Offramp,Cluster,Cause,Outcome} MetricName="Retirements" Cluster="${ClusterName}"', 'Sum')
  - { title: Under way, stat: Maximum, metrics: [ActiveRetirements, BlockedDrains, StuckDrains] }
  - { title: Nodes, stat: Maximum, metrics: [UnhealthyNodes, UnrepairedNodes, EmptyNodes] }
  - { title: "Event to first eviction, p90", stat: p90, metrics: [FirstEvictionSeconds] }
  - { title: "Drain time, p90", stat: p90, metrics: [DrainSeconds] }
  - { title: Forced and undrained, stat: Sum, metrics: [PodsForced, ForcedTerminations, UndrainedTerminations, LocalVolumesLost] }
  - { title: Circuit breakers and reach, stat: Maximum, metrics: [BrakesTripped, UnreadableObjects, ClusterUnreachable] }
  - { title: Canaries and failed notifications, stat: Sum, metrics: [Canary, NotificationFailures] }
  - title: Function errors
    stat: Sum
    metrics:
      - [AWS/Lambda, Errors, FunctionName, "${Intake}"]
      - [AWS/Lambda, Errors, FunctionName, "${Worker}"]
      - [AWS/Lambda, Errors, FunctionName, "${Sweeper}"]
  - title: Function throttles
    stat: Sum
    metrics:
      - [AWS/Lambda, Throttles, FunctionName, "${Intake}"]
      - [AWS/Lambda, Throttles, FunctionName, "${Worker}"]
      - [AWS/Lambda, Throttles, FunctionName, "${Sweeper}"]
  - title: Oldest message, seconds
    stat: Maximum
    metrics:
      - [AWS/SQS, ApproximateAgeOfOldestMessage, QueueName, "${EventsQueue.QueueName}"]
      - [AWS/SQS, ApproximateAgeOfOldestMessage, QueueName, "${WakeQueue.QueueName}"]
  - title: Dead letters
    stat: Maximum
    metrics:
      - [AWS/SQS, ApproximateNumberOfMessagesVisible, QueueName, "${EventsDeadLetters.QueueName}"]
      - [AWS/SQS, ApproximateNumberOfMessagesVisible, QueueName, "${WakeDeadLetters.QueueName}"]
