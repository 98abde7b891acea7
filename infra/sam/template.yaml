# infra/cdk builds the same resources, and a test holds the two equal: change both.
AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Offramp drains, repairs and replaces the EC2 nodes of one EKS cluster.

Parameters:
  ClusterName:
    Type: String
    Description: The EKS cluster, in this account and region.
    AllowedPattern: "[0-9A-Za-z][0-9A-Za-z_-]{0,99}"
    ConstraintDescription: must be the name of an EKS cluster, not its ARN
  Architecture:
    Type: String
    Description: What the zips were built for.
    Default: x86_64
    AllowedValues: [x86_64, arm64]
  ExtraTags:
    Type: String
    Description: Further tags that mark this cluster's instances as managed, as a comma-separated list of key or key=value.
    Default: ""
    AllowedPattern: "([^,=*?][^,*?]*(,[^,=*?][^,*?]*)*)?"
    ConstraintDescription: must be items of key or key=value with commas between them and no wildcards
  Hooks:
    Type: String
    Description: The names of the lifecycle hooks to answer.
    Default: offramp-terminate,offramp-launch
    AllowedPattern: "[0-9A-Za-z_/-]+(,[0-9A-Za-z_/-]+)*"
    ConstraintDescription: must be hook names with commas between them and no spaces
  HookTopicArn:
    Type: String
    Description: An SNS topic that existing hooks publish to. The events queue subscribes to it.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+)?"
    ConstraintDescription: must be the ARN of a standard SNS topic
  Shadow:
    Type: String
    Description: With true, the functions log their plans and have no permission to act.
    Default: "false"
    AllowedValues: ["true", "false"]
  ZonalLaunch:
    Type: String
    Description: With false, the functions may not call LaunchInstances, so the group chooses each replacement's zone.
    Default: "true"
    AllowedValues: ["true", "false"]
  NodeRoleArns:
    Type: String
    Description: The nodes' IAM roles, comma-separated. Lets LaunchInstances run instances with them, should AWS refuse it otherwise.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:iam::[0-9]{12}:role/[0-9A-Za-z/_+=.@-]+(,arn:[a-z-]+:iam::[0-9]{12}:role/[0-9A-Za-z/_+=.@-]+)*)?"
    ConstraintDescription: must be ARNs of IAM roles, not of instance profiles, with commas between them and no spaces or wildcards
  PrometheusWorkspaceArns:
    Type: String
    Description: The Prometheus workspaces that gates may query, comma-separated. By default, all in this account and region.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:aps:[a-z0-9-]+:[0-9]{12}:workspace/[0-9A-Za-z*-]+(,arn:[a-z-]+:aps:[a-z0-9-]+:[0-9]{12}:workspace/[0-9A-Za-z*-]+)*)?"
    ConstraintDescription: must be ARNs of Prometheus workspaces with commas between them and no spaces
  WorkerConcurrency:
    Type: Number
    Description: The most workers that run at once, from 2 to 1000. With 0, there is no cap.
    Default: 0
    MinValue: 0
    MaxValue: 1000
  ImageParameters:
    Type: String
    Description: Your SSM parameters that launch templates name their AMIs by, such as /amis/*. AWS's public ones are always readable.
    Default: ""
    AllowedPattern: ^(/[A-Za-z0-9_.-][A-Za-z0-9_./*-]*)?$
    ConstraintDescription: must be a parameter's path from its first slash, and may end in *
  SubnetIds:
    Type: String
    Description: Private subnets for the functions, comma-separated. Needed when the cluster's endpoint is private or restricted by address.
    Default: ""
    AllowedPattern: "(subnet-[0-9a-f]+(,subnet-[0-9a-f]+)*)?"
    ConstraintDescription: must be subnet ids with commas between them and no spaces
  SecurityGroupIds:
    Type: String
    Description: Security groups that may reach the cluster's endpoint on port 443, comma-separated.
    Default: ""
    AllowedPattern: "(sg-[0-9a-f]+(,sg-[0-9a-f]+)*)?"
    ConstraintDescription: must be security group ids with commas between them and no spaces
  NotifyTopicArn:
    Type: String
    Description: An SNS topic for notifications about retirements.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+)?"
    ConstraintDescription: must be the ARN of a standard SNS topic
  WebhookUrlFrom:
    Type: String
    Description: The full ARN of the SSM parameter or Secrets Manager secret that holds the webhook's URL.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:(ssm:[a-z0-9-]+:[0-9]{12}:parameter/|secretsmanager:[a-z0-9-]+:[0-9]{12}:secret:)[0-9A-Za-z/_+=.@-]+)?"
    ConstraintDescription: must be the ARN of an SSM parameter or of a Secrets Manager secret, not the URL itself
  WebhookFormat:
    Type: String
    Description: The form of the webhook's body.
    Default: json
    AllowedValues: [json, slack, template]
  WebhookTemplate:
    Type: String
    Description: The webhook's body, when WebhookFormat is template.
    Default: ""
  AlarmTopicArn:
    Type: String
    Description: An SNS topic that hears when an alarm fires and when it clears.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+)?"
    ConstraintDescription: must be the ARN of a standard SNS topic
  Dashboard:
    Type: String
    Description: With true, creates a CloudWatch dashboard.
    Default: "false"
    AllowedValues: ["true", "false"]
  LogLevel:
    Type: String
    Description: How much the functions log.
    Default: info
    AllowedValues: [error, warn, info, debug]
  LogRetentionDays:
    Type: Number
    Description: How long logs are kept.
    Default: 30
    AllowedValues: [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922, 3288, 3653]
  PermissionsBoundaryArn:
    Type: String
    Description: A permissions boundary for both roles.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:iam::([0-9]{12}|aws):policy/.+)?"
    ConstraintDescription: must be the ARN of an IAM policy

Rules:
  SubnetsNeedSecurityGroups:
    RuleCondition: !Not [!Equals [!Ref SubnetIds, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref SecurityGroupIds, ""]]
        AssertDescription: SubnetIds needs SecurityGroupIds. The cluster's own security group will do.
  SecurityGroupsNeedSubnets:
    RuleCondition: !Not [!Equals [!Ref SecurityGroupIds, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref SubnetIds, ""]]
        AssertDescription: SecurityGroupIds needs SubnetIds.
  LambdaTakesNoCapOfOne:
    Assertions:
      - Assert: !Not [!Equals [!Ref WorkerConcurrency, "1"]]
        AssertDescription: WorkerConcurrency must be at least 2, or 0 for no cap.
  TemplateFormatNeedsTemplate:
    RuleCondition: !Equals [!Ref WebhookFormat, template]
    Assertions:
      - Assert: !Not [!Equals [!Ref WebhookTemplate, ""]]
        AssertDescription: WebhookFormat=template needs WebhookTemplate.
  TemplateNeedsTemplateFormat:
    RuleCondition: !Not [!Equals [!Ref WebhookTemplate, ""]]
    Assertions:
      - Assert: !Equals [!Ref WebhookFormat, template]
        AssertDescription: WebhookTemplate needs WebhookFormat=template. For another format, clear it with WebhookTemplate=

Conditions:
  Acts: !Equals [!Ref Shadow, "false"]
  LaunchesInZones: !And [!Condition Acts, !Equals [!Ref ZonalLaunch, "true"]]
  RunsNodes: !And [!Condition LaunchesInZones, !Not [!Equals [!Ref NodeRoleArns, ""]]]
  RunsOwnImages: !And [!Condition RunsNodes, !Condition HasImageParameters]
  ActsOnExtraTags: !And [!Condition Acts, !Not [!Equals [!Ref ExtraTags, ""]]]
  Publishes: !And [!Condition Acts, !Not [!Equals [!Ref NotifyTopicArn, ""]]]
  InVpc: !And [!Not [!Equals [!Ref SubnetIds, ""]], !Not [!Equals [!Ref SecurityGroupIds, ""]]]
  HasImageParameters: !Not [!Equals [!Ref ImageParameters, ""]]
  HasWorkspaces: !Not [!Equals [!Ref PrometheusWorkspaceArns, ""]]
  CapsWorkers: !Not [!Equals [!Ref WorkerConcurrency, "0"]]
  DetectsRecursion: !Equals [!Ref AWS::Partition, aws]
  HasHookTopic: !Not [!Equals [!Ref HookTopicArn, ""]]
  HasAlarmTopic: !Not [!Equals [!Ref AlarmTopicArn, ""]]
  HasBoundary: !Not [!Equals [!Ref PermissionsBoundaryArn, ""]]
  HasDashboard: !Equals [!Ref Dashboard, "true"]
  # The padding gives an empty value a third field to select.
  WebhookInParameter: !Equals [!Select [2, !Split [":", !Sub "${WebhookUrlFrom}:::"]], ssm]
  WebhookInSecret: !Equals [!Select [2, !Split [":", !Sub "${WebhookUrlFrom}:::"]], secretsmanager]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [!Ref Architecture]
    # A long drain is a chain of wake-ups, which Lambda would otherwise cut at about 16.
    # Other partitions have neither the limit nor the setting.
    RecursiveLoop: !If [DetectsRecursion, Allow, !Ref AWS::NoValue]
    LoggingConfig:
      LogGroup: !Ref Logs
    VpcConfig: !If
      - InVpc
      - SubnetIds: !Split [",", !Ref SubnetIds]
        SecurityGroupIds: !Split [",", !Ref SecurityGroupIds]
      - !Ref AWS::NoValue
    Environment:
      Variables:
        OFFRAMP_CLUSTER: !Ref ClusterName
        OFFRAMP_WAKE_QUEUE_URL: !Ref WakeQueue
        OFFRAMP_SWEEP_QUEUE_URL: !Ref SweepQueue
        OFFRAMP_EXTRA_TAGS: !Ref ExtraTags
        OFFRAMP_HOOKS: !Ref Hooks
        OFFRAMP_SHADOW: !Ref Shadow
        OFFRAMP_LOG_LEVEL: !Ref LogLevel

Resources:
  # Queues. A failed message comes back well inside a spot notice's two minutes,
  # and is tried for a quarter of an hour before it is dead-lettered.

  EventsQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      VisibilityTimeout: 30
      RedrivePolicy: { deadLetterTargetArn: !GetAtt EventsDeadLetters.Arn, maxReceiveCount: 30 }

  WakeQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      VisibilityTimeout: 70
      RedrivePolicy: { deadLetterTargetArn: !GetAtt WakeDeadLetters.Arn, maxReceiveCount: 13 }

  # Admissions and notifications that should not wait for the next sweep.
  SweepQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      VisibilityTimeout: 70
      RedrivePolicy: { deadLetterTargetArn: !GetAtt WakeDeadLetters.Arn, maxReceiveCount: 13 }

  EventsDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      MessageRetentionPeriod: 1209600

  WakeDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      MessageRetentionPeriod: 1209600

  # The rules are granted by name, so that they can come after the policies and lose no early event.
  # The second pattern is for the unnamed rules of the first release, while an upgrade replaces them.
  EventsQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref EventsQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: { AWS: "*" }
            Action: sqs:*
            Resource: !GetAtt EventsQueue.Arn
            Condition:
              Bool: { aws:SecureTransport: "false" }
          - Effect: Allow
            Principal: { Service: events.amazonaws.com }
            Action: sqs:SendMessage
            Resource: !GetAtt EventsQueue.Arn
            Condition:
              ArnLike:
                aws:SourceArn:
                  - !Sub
                    - arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/offramp-${Id}-*
                    - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
                  - !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/${AWS::StackName}-*Rule*
          - !If
            - HasHookTopic
            - Effect: Allow
              Principal: { Service: sns.amazonaws.com }
              Action: sqs:SendMessage
              Resource: !GetAtt EventsQueue.Arn
              Condition:
                ArnEquals: { aws:SourceArn: !Ref HookTopicArn }
            - !Ref AWS::NoValue

  EventsDeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref EventsDeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: { AWS: "*" }
            Action: sqs:*
            Resource: !GetAtt EventsDeadLetters.Arn
            Condition:
              Bool: { aws:SecureTransport: "false" }
          - Effect: Allow
            Principal: { Service: events.amazonaws.com }
            Action: sqs:SendMessage
            Resource: !GetAtt EventsDeadLetters.Arn
            Condition:
              ArnLike:
                aws:SourceArn:
                  - !Sub
                    - arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/offramp-${Id}-*
                    - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
                  - !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/${AWS::StackName}-*Rule*

  WakeQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref WakeQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: { AWS: "*" }
            Action: sqs:*
            Resource: !GetAtt WakeQueue.Arn
            Condition:
              Bool: { aws:SecureTransport: "false" }

  SweepQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref SweepQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: { AWS: "*" }
            Action: sqs:*
            Resource: !GetAtt SweepQueue.Arn
            Condition:
              Bool: { aws:SecureTransport: "false" }

  WakeDeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref WakeDeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: { AWS: "*" }
            Action: sqs:*
            Resource: !GetAtt WakeDeadLetters.Arn
            Condition:
              Bool: { aws:SecureTransport: "false" }

  HookSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasHookTopic
    DependsOn: EventsQueuePolicy
    Properties:
      TopicArn: !Ref HookTopicArn
      Region: !Ref AWS::Region
      Protocol: sqs
      Endpoint: !GetAtt EventsQueue.Arn

  # Rules. EC2's events name no cluster, so intake tells ours from the rest.

  InterruptionRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-InterruptionRule
        - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
      Description: Offramp, interruptions and rebalance recommendations
      State: ENABLED
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Spot Instance Interruption Warning
          - EC2 Capacity Reservation Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig: { Arn: !GetAtt EventsDeadLetters.Arn }

  StateChangeRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-StateChangeRule
        - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
      Description: Offramp, instances that stop or terminate
      State: ENABLED
      EventPattern:
        source: [aws.ec2]
        detail-type: [EC2 Instance State-change Notification]
        detail:
          state: [stopping, stopped, shutting-down, terminated]
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig: { Arn: !GetAtt EventsDeadLetters.Arn }

  HealthRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-HealthRule
        - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
      Description: Offramp, scheduled changes and degraded hardware
      State: ENABLED
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail:
          service: [EC2]
          eventTypeCategory: [scheduledChange, issue]
          eventScopeCode: [{ anything-but: [PUBLIC] }, { exists: false }]
          eventRegion: [!Ref AWS::Region, { exists: false }]
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig: { Arn: !GetAtt EventsDeadLetters.Arn }

  LifecycleRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-LifecycleRule
        - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
      Description: Offramp, lifecycle hooks
      State: ENABLED
      EventPattern:
        source: [aws.autoscaling]
        detail-type:
          - EC2 Instance-terminate Lifecycle Action
          - EC2 Instance-launch Lifecycle Action
        detail:
          LifecycleHookName: !Split [",", !Ref Hooks]
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig: { Arn: !GetAtt EventsDeadLetters.Arn }

  # The canary also keeps functions in a VPC from going inactive.
  CanaryRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-CanaryRule
        - { Id: !Select [4, !Split ["-", !Select [2, !Split ["/", !Ref AWS::StackId]]]] }
      Description: Offramp, canary
      State: ENABLED
      ScheduleExpression: rate(5 minutes)
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig: { Arn: !GetAtt EventsDeadLetters.Arn }
          Input: '{"offramp":"canary"}'

  SweepRule:
    Type: AWS::Events::Rule
    Properties:
      Description: Offramp, sweep
      State: ENABLED
      ScheduleExpression: rate(1 minute)
      Targets:
        - Id: Target0
          Arn: !GetAtt Sweeper.Arn
          RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }

  SweepPermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !GetAtt Sweeper.Arn
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt SweepRule.Arn

  # Functions. `make package` builds the zips.

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /offramp/${ClusterName}
      RetentionInDays: !Ref LogRetentionDays

  Intake:
    Type: AWS::Serverless::Function
    Properties:
      Description: Offramp intake, which stores notices and starts drains
      CodeUri: ../../target/lambda/offramp-intake/bootstrap.zip
      Role: !GetAtt DrainRole.Arn
      MemorySize: 512
      Timeout: 20
      Environment:
        Variables:
          OFFRAMP_FUNCTION: intake

  Worker:
    Type: AWS::Serverless::Function
    Properties:
      Description: Offramp worker, which carries each retirement to its end
      CodeUri: ../../target/lambda/offramp-worker/bootstrap.zip
      Role: !GetAtt DrainRole.Arn
      MemorySize: 512
      Timeout: 60
      Environment:
        Variables:
          OFFRAMP_FUNCTION: worker

  Sweeper:
    Type: AWS::Serverless::Function
    Properties:
      Description: Offramp sweeper, which looks over the fleet each minute
      CodeUri: ../../target/lambda/offramp-sweeper/bootstrap.zip
      Role: !GetAtt SweepRole.Arn
      # For the processor time that comes with it: a sweep may parse every pod of the cluster.
      MemorySize: 1024
      Timeout: 55
      Environment:
        Variables:
          OFFRAMP_FUNCTION: sweeper
          OFFRAMP_NOTIFY_TOPIC_ARN: !Ref NotifyTopicArn
          OFFRAMP_WEBHOOK_URL_FROM: !Ref WebhookUrlFrom
          OFFRAMP_WEBHOOK_FORMAT: !Ref WebhookFormat
          OFFRAMP_WEBHOOK_TEMPLATE: !Ref WebhookTemplate

  # The next sweep is a failed one's retry.
  SweeperInvokeConfig:
    Type: AWS::Lambda::EventInvokeConfig
    Properties:
      FunctionName: !Ref Sweeper
      Qualifier: $LATEST
      MaximumEventAgeInSeconds: 60
      MaximumRetryAttempts: 0

  # No batching window: on a quiet queue any window can add 20 s.
  IntakeMapping:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref Intake
      EventSourceArn: !GetAtt EventsQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]

  WorkerMapping:
    Type: AWS::Lambda::EventSourceMapping
    Condition: Acts
    Properties:
      FunctionName: !Ref Worker
      EventSourceArn: !GetAtt WakeQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig: !If [CapsWorkers, { MaximumConcurrency: !Ref WorkerConcurrency }, !Ref AWS::NoValue]

  # Admissions take turns, so more at once would only wait.
  SweeperMapping:
    Type: AWS::Lambda::EventSourceMapping
    Condition: Acts
    Properties:
      FunctionName: !Ref Sweeper
      EventSourceArn: !GetAtt SweepQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig: { MaximumConcurrency: 2 }

  # Permissions. Describe calls cannot be limited to a resource.

  DrainRole:
    Type: AWS::IAM::Role
    Properties:
      Description: Offramp intake and worker
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: sts:AssumeRole }
      Policies:
        - PolicyName: offramp
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Log
                Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt Logs.Arn
              - !If
                - InVpc
                - Sid: JoinVpc
                  Effect: Allow
                  Action:
                    - ec2:AssignPrivateIpAddresses
                    - ec2:CreateNetworkInterface
                    - ec2:DeleteNetworkInterface
                    - ec2:DescribeNetworkInterfaces
                    - ec2:DescribeSubnets
                    - ec2:UnassignPrivateIpAddresses
                  Resource: "*"
                  # Lambda's own calls lack this key; the code's calls carry it.
                  Condition:
                    "Null": { lambda:SourceFunctionArn: "true" }
                - !Ref AWS::NoValue
              - Sid: FindCluster
                Effect: Allow
                Action: eks:DescribeCluster
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}
              - Sid: ReadFleet
                Effect: Allow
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
              # A retirement reads the gates again before its first eviction.
              - Sid: ReadAlarms
                Effect: Allow
                Action: cloudwatch:DescribeAlarms
                Resource: "*"
              - Sid: QueryPrometheus
                Effect: Allow
                Action: aps:QueryMetrics
                Resource: !If
                  - HasWorkspaces
                  - !Split [",", !Ref PrometheusWorkspaceArns]
                  - !Sub arn:${AWS::Partition}:aps:${AWS::Region}:${AWS::AccountId}:workspace/*
              - Sid: ReceiveEvents
                Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt EventsQueue.Arn
              - !If
                - Acts
                - Sid: SendAndReceiveWakeUps
                  Effect: Allow
                  Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                  Resource: !GetAtt WakeQueue.Arn
                - !Ref AWS::NoValue
              - !If
                - Acts
                - { Sid: AskSweeper, Effect: Allow, Action: sqs:SendMessage, Resource: !GetAtt SweepQueue.Arn }
                - !Ref AWS::NoValue
              - !If
                - Acts
                - Sid: ChangeManagedGroups
                  Effect: Allow
                  Action:
                    - autoscaling:CompleteLifecycleAction
                    - autoscaling:RecordLifecycleActionHeartbeat
                    - autoscaling:SetDesiredCapacity
                    - autoscaling:TerminateInstanceInAutoScalingGroup
                    - autoscaling:UpdateAutoScalingGroup
                  Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*
                  Condition:
                    StringEquals: { aws:ResourceTag/offramp/managed: !Ref ClusterName }
                - !Ref AWS::NoValue
              - !If
                - Acts
                - Sid: ChangeManagedInstances
                  Effect: Allow
                  Action: [ec2:RebootInstances, ec2:TerminateInstances]
                  Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                  Condition:
                    StringEquals: { aws:ResourceTag/offramp/managed: !Ref ClusterName }
                - !Ref AWS::NoValue
              - !If
                - LaunchesInZones
                - Sid: LaunchInManagedGroups
                  Effect: Allow
                  Action: autoscaling:LaunchInstances
                  Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*
                  Condition:
                    StringEquals: { aws:ResourceTag/offramp/managed: !Ref ClusterName }
                - !Ref AWS::NoValue
              # LaunchInstances checks these two on its caller. A fleet has no tag to limit it by, so the role may not ask for one itself.
              - !If
                - LaunchesInZones
                - Sid: LetLaunchInstancesRun
                  Effect: Allow
                  Action: [ec2:CreateFleet, ec2:DescribeLaunchTemplateVersions]
                  Resource: "*"
                  Condition:
                    Bool: { aws:ViaAWSService: "true" }
                    StringEquals: { aws:RequestedRegion: !Ref AWS::Region }
                - !Ref AWS::NoValue
              # What EC2 checks if that fleet runs as the caller.
              - !If
                - RunsNodes
                - Sid: RunNodes
                  Effect: Allow
                  Action: ec2:RunInstances
                  Resource: "*"
                  Condition:
                    Bool: { aws:ViaAWSService: "true" }
                    StringEquals: { aws:RequestedRegion: !Ref AWS::Region }
                - !Ref AWS::NoValue
              - !If
                - RunsNodes
                - Sid: TagNewNodes
                  Effect: Allow
                  Action: ec2:CreateTags
                  Resource: "*"
                  Condition:
                    StringEquals: { ec2:CreateAction: [CreateFleet, RunInstances] }
                - !Ref AWS::NoValue
              - !If
                - RunsNodes
                - Sid: PassNodeRoles
                  Effect: Allow
                  Action: iam:PassRole
                  Resource: !Split [",", !Ref NodeRoleArns]
                  Condition:
                    StringEquals: { iam:PassedToService: [ec2.amazonaws.com, ec2.amazonaws.com.cn] }
                - !Ref AWS::NoValue
              - !If
                - RunsNodes
                - Sid: ResolvePublicImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
                - !Ref AWS::NoValue
              - !If
                - RunsOwnImages
                - Sid: ResolveOwnImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${ImageParameters}
                - !Ref AWS::NoValue

  # An extra tag may sit on the instances alone, and may be the same in every cluster. So IAM
  # checks the cluster's own tags, and the functions check the extra one.
  # The document is a string because only a string can have the cluster's name in a key.
  ExtraTagsPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: ActsOnExtraTags
    Properties:
      Description: Offramp, changes to groups and instances that carry the cluster's own tag
      Roles: [!Ref DrainRole]
      PolicyDocument: !Sub |
        {"Version": "2012-10-17", "Statement": [
          {"Effect": "Allow",
           "Action": ["autoscaling:CompleteLifecycleAction", "autoscaling:RecordLifecycleActionHeartbeat",
                      "autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup",
                      "autoscaling:UpdateAutoScalingGroup"],
           "Resource": "arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*",
           "Condition": {"Null": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "false"},
                         "StringEqualsIfExists": {"aws:ResourceTag/offramp/managed": "${ClusterName}"}}},
          {"Effect": "Allow",
           "Action": ["autoscaling:CompleteLifecycleAction", "autoscaling:RecordLifecycleActionHeartbeat",
                      "autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup",
                      "autoscaling:UpdateAutoScalingGroup"],
           "Resource": "arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*",
           "Condition": {"StringEquals": {"aws:ResourceTag/eks:cluster-name": "${ClusterName}"},
                         "StringEqualsIfExists": {"aws:ResourceTag/offramp/managed": "${ClusterName}"}}},
          {"Effect": "Allow",
           "Action": ["ec2:RebootInstances", "ec2:TerminateInstances"],
           "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition": {"Null": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "false"},
                         "StringEqualsIfExists": {"aws:ResourceTag/offramp/managed": "${ClusterName}"}}},
          {"Effect": "Allow",
           "Action": ["ec2:RebootInstances", "ec2:TerminateInstances"],
           "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition": {"StringEquals": {"aws:ResourceTag/eks:cluster-name": "${ClusterName}"},
                         "StringEqualsIfExists": {"aws:ResourceTag/offramp/managed": "${ClusterName}"}}},
          {"Effect": "Allow",
           "Action": ["ec2:RebootInstances", "ec2:TerminateInstances"],
           "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition": {"StringEquals": {"aws:ResourceTag/aws:eks:cluster-name": "${ClusterName}"},
                         "StringEqualsIfExists": {"aws:ResourceTag/offramp/managed": "${ClusterName}"}}},
          {"Effect": "Allow",
           "Action": ["ec2:RebootInstances", "ec2:TerminateInstances"],
           "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition": {"StringEquals": {"aws:ResourceTag/eks:eks-cluster-name": "${ClusterName}"},
                         "StringEqualsIfExists": {"aws:ResourceTag/offramp/managed": "${ClusterName}"}}}
        ]}

  SweepRole:
    Type: AWS::IAM::Role
    Properties:
      Description: Offramp sweeper
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: lambda.amazonaws.com }, Action: sts:AssumeRole }
      Policies:
        - PolicyName: offramp
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Log
                Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt Logs.Arn
              - !If
                - InVpc
                - Sid: JoinVpc
                  Effect: Allow
                  Action:
                    - ec2:AssignPrivateIpAddresses
                    - ec2:CreateNetworkInterface
                    - ec2:DeleteNetworkInterface
                    - ec2:DescribeNetworkInterfaces
                    - ec2:DescribeSubnets
                    - ec2:UnassignPrivateIpAddresses
                  Resource: "*"
                  # Lambda's own calls lack this key; the code's calls carry it.
                  Condition:
                    "Null": { lambda:SourceFunctionArn: "true" }
                - !Ref AWS::NoValue
              - Sid: FindCluster
                Effect: Allow
                Action: eks:DescribeCluster
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}
              - Sid: ReadFleet
                Effect: Allow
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
              # Composite alarms and ARC's list cannot be narrowed.
              - Sid: ReadSignals
                Effect: Allow
                Action:
                  - arc-zonal-shift:ListManagedResources
                  - cloudwatch:DescribeAlarms
                Resource: "*"
              - Sid: QueryPrometheus
                Effect: Allow
                Action: aps:QueryMetrics
                Resource: !If
                  - HasWorkspaces
                  - !Split [",", !Ref PrometheusWorkspaceArns]
                  - !Sub arn:${AWS::Partition}:aps:${AWS::Region}:${AWS::AccountId}:workspace/*
              # EC2 checks this on whoever has it resolve a template's `resolve:ssm:` AMI.
              - Sid: ResolvePublicImages
                Effect: Allow
                Action: ssm:GetParameters
                Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
              - !If
                - HasImageParameters
                - Sid: ResolveOwnImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${ImageParameters}
                - !Ref AWS::NoValue
              - Sid: ReadNodeGroups
                Effect: Allow
                Action: eks:DescribeNodegroup
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/${ClusterName}/*/*
              - !If
                - Acts
                - { Sid: SendWakeUps, Effect: Allow, Action: sqs:SendMessage, Resource: !GetAtt WakeQueue.Arn }
                - !Ref AWS::NoValue
              - !If
                - Acts
                - Sid: SendAndReceiveSweepRequests
                  Effect: Allow
                  Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                  Resource: !GetAtt SweepQueue.Arn
                - !Ref AWS::NoValue
              - !If
                - Publishes
                - { Sid: Notify, Effect: Allow, Action: sns:Publish, Resource: !Ref NotifyTopicArn }
                - !Ref AWS::NoValue
              - !If
                - WebhookInParameter
                - { Sid: ReadWebhookParameter, Effect: Allow, Action: ssm:GetParameter, Resource: !Ref WebhookUrlFrom }
                - !Ref AWS::NoValue
              - !If
                - WebhookInSecret
                - { Sid: ReadWebhookSecret, Effect: Allow, Action: secretsmanager:GetSecretValue, Resource: !Ref WebhookUrlFrom }
                - !Ref AWS::NoValue

  # `offramp manifest` binds this Kubernetes group to its RBAC.
  DrainAccess:
    Type: AWS::EKS::AccessEntry
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt DrainRole.Arn
      Type: STANDARD
      KubernetesGroups: [offramp]

  SweepAccess:
    Type: AWS::EKS::AccessEntry
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt SweepRole.Arn
      Type: STANDARD
      KubernetesGroups: [offramp]

  # Alarms. Those on a sweep's gauges keep their state while no sweep reports.

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-DeadLetters
      AlarmDescription: "A message could not be handled and lies in a dead-letter queue. Runbook: docs/alarms.md#deadletters"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Metrics:
        - { Id: expr_1, Expression: SUM(METRICS()), ReturnData: true }
        - Id: events
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions: [{ Name: QueueName, Value: !GetAtt EventsDeadLetters.QueueName }]
            Period: 300
            Stat: Maximum
        - Id: wake
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions: [{ Name: QueueName, Value: !GetAtt WakeDeadLetters.QueueName }]
            Period: 300
            Stat: Maximum
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching

  FunctionErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-FunctionErrors
      AlarmDescription: "A function has been crashing or timing out for 10 minutes. Runbook: docs/alarms.md#functionerrors"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Metrics:
        - { Id: expr_1, Expression: SUM(METRICS()), ReturnData: true }
        - Id: intake
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions: [{ Name: FunctionName, Value: !Ref Intake }]
            Period: 300
            Stat: Sum
        - Id: worker
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions: [{ Name: FunctionName, Value: !Ref Worker }]
            Period: 300
            Stat: Sum
        - Id: sweeper
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions: [{ Name: FunctionName, Value: !Ref Sweeper }]
            Period: 300
            Stat: Sum
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching

  SilentCanaryAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-SilentCanary
      AlarmDescription: "No canary came through for 15 minutes, so notices may be going unhandled. Runbook: docs/alarms.md#silentcanary"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: Canary
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching

  SilentSweeperAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-SilentSweeper
      AlarmDescription: "No sweep ended for 10 minutes. Runbook: docs/alarms.md#silentsweeper"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: ClusterUnreachable
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: SampleCount
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching

  ClusterUnreachableAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-ClusterUnreachable
      AlarmDescription: "The cluster could not be read for 5 minutes. Runbook: docs/alarms.md#clusterunreachable"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: ClusterUnreachable
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Minimum
      Period: 60
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore

  StuckDrainAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-StuckDrain
      AlarmDescription: "A drain has been blocked for 15 minutes. Runbook: docs/alarms.md#stuckdrain"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: StuckDrains
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore

  UnrepairedNodeAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-UnrepairedNode
      AlarmDescription: "A node has been due for repair for 30 minutes and nothing is repairing it. Runbook: docs/alarms.md#unrepairednode"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: UnrepairedNodes
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore

  UndrainedTerminationAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-UndrainedTermination
      AlarmDescription: "An instance went away with pods still on it. Runbook: docs/alarms.md#undrainedtermination"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: UndrainedTerminations
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching

  ForcedTerminationAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-ForcedTermination
      AlarmDescription: "An instance went away after pods were forced off it, or with a local volume. Runbook: docs/alarms.md#forcedtermination"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: ForcedTerminations
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching

  UnreadableObjectAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-UnreadableObject
      AlarmDescription: "A Retirement or Roll cannot be decoded, so its work has stopped. Runbook: docs/alarms.md#unreadableobject"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: UnreadableObjects
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore

  BrakeTrippedAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-BrakeTripped
      AlarmDescription: "A circuit breaker has stopped repairs or replacements. Runbook: docs/alarms.md#braketripped"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: BrakesTripped
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore

  NotificationFailuresAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-NotificationFailures
      AlarmDescription: "A notification could not be delivered. Runbook: docs/alarms.md#notificationfailures"
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: NotificationFailures
      Dimensions: [{ Name: Cluster, Value: !Ref ClusterName }]
      Statistic: Sum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching

  MetricsDashboard:
    Type: AWS::CloudWatch::Dashboard
    Condition: HasDashboard
    Properties:
      DashboardName: !Sub offramp-${ClusterName}-${AWS::Region}
      DashboardBody: !Sub |
        {"widgets": [
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Retirements by cause and outcome", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              [{"id": "retirements", "expression": "SEARCH('{Offramp,Cluster,Cause,Outcome} MetricName=\"Retirements\" Cluster=\"${ClusterName}\"', 'Sum')"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Under way", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["Offramp", "ActiveRetirements", "Cluster", "${ClusterName}"],
              ["Offramp", "BlockedDrains", "Cluster", "${ClusterName}"],
              ["Offramp", "StuckDrains", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Nodes", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["Offramp", "UnhealthyNodes", "Cluster", "${ClusterName}"],
              ["Offramp", "UnrepairedNodes", "Cluster", "${ClusterName}"],
              ["Offramp", "EmptyNodes", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Event to first eviction, p90", "region": "${AWS::Region}", "stat": "p90", "period": 300, "metrics": [
              ["Offramp", "FirstEvictionSeconds", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Drain time, p90", "region": "${AWS::Region}", "stat": "p90", "period": 300, "metrics": [
              ["Offramp", "DrainSeconds", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Forced and undrained", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["Offramp", "PodsForced", "Cluster", "${ClusterName}"],
              ["Offramp", "ForcedTerminations", "Cluster", "${ClusterName}"],
              ["Offramp", "UndrainedTerminations", "Cluster", "${ClusterName}"],
              ["Offramp", "LocalVolumesLost", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Circuit breakers and reach", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["Offramp", "BrakesTripped", "Cluster", "${ClusterName}"],
              ["Offramp", "UnreadableObjects", "Cluster", "${ClusterName}"],
              ["Offramp", "ClusterUnreachable", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Canaries and failed notifications", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["Offramp", "Canary", "Cluster", "${ClusterName}"],
              ["Offramp", "NotificationFailures", "Cluster", "${ClusterName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Function errors", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["AWS/Lambda", "Errors", "FunctionName", "${Intake}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${Worker}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${Sweeper}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Function throttles", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["AWS/Lambda", "Throttles", "FunctionName", "${Intake}"],
              ["AWS/Lambda", "Throttles", "FunctionName", "${Worker}"],
              ["AWS/Lambda", "Throttles", "FunctionName", "${Sweeper}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Oldest message, seconds", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", "${EventsQueue.QueueName}"],
              ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", "${WakeQueue.QueueName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Dead letters", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${EventsDeadLetters.QueueName}"],
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${WakeDeadLetters.QueueName}"]]}}
        ]}

Outputs:
  EventsQueueArn:
    Description: The target for a hook that sends straight to SQS.
    Value: !GetAtt EventsQueue.Arn
  EventsQueueUrl:
    Description: The queue that intake reads.
    Value: !Ref EventsQueue
  EventsDeadLettersUrl:
    Description: Events that could not be delivered or handled.
    Value: !Ref EventsDeadLetters
  WakeDeadLettersUrl:
    Description: Wake-ups that could not be handled.
    Value: !Ref WakeDeadLetters
  DrainRoleArn:
    Description: The role of intake and worker.
    Value: !GetAtt DrainRole.Arn
  SweepRoleArn:
    Description: The sweeper's role, to name in a KMS key's policy.
    Value: !GetAtt SweepRole.Arn
