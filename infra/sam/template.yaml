# The parts between "Generated" and "End of generated" come from infra/stack.yaml. Edit that, and run `make stacks`.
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
  NodeGroupUpdates:
    Type: String
    Description: Lets a Roll start EKS's own update of a managed node group, which cannot be stopped.
    Default: "false"
    AllowedValues: ["true", "false"]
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
  SweeperMemory:
    Type: Number
    Description: The sweeper's memory in MB. More memory also gives it more processor time, for a large cluster.
    Default: 1024
    MinValue: 128
    MaxValue: 10240
  ImageParameters:
    Type: String
    Description: Your SSM parameters that launch templates name their AMIs by, such as /amis/*. AWS's public ones are always readable.
    Default: ""
    AllowedPattern: ^(/[A-Za-z0-9_.-][A-Za-z0-9_./*-]*)?$
    ConstraintDescription: must be a parameter's path from its first slash, and may end in *
  SharedImageParameterArn:
    Type: String
    Description: The ARN of an SSM parameter that another account shares, and that launch templates name their AMI by.
    Default: ""
    AllowedPattern: ^(arn:aws[a-z-]*:ssm:[a-z0-9-]+:[0-9]{12}:parameter/[A-Za-z0-9_./*-]+)?$
    ConstraintDescription: must be a parameter's ARN, and may end in *
  PromoteParameters:
    Type: String
    Description: The SSM parameters to which a Roll may promote its AMI, such as /amis/production/*.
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
  WebhookMessages:
    Type: String
    Description: With important, the webhook gets only what someone should look at. By default slack gets those, and other formats get all.
    Default: ""
    AllowedValues: ["", important, all]
  AlarmTopicArn:
    Type: String
    Description: An SNS topic that hears when an alarm fires and when it clears.
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[0-9A-Za-z_-]+)?"
    ConstraintDescription: must be the ARN of a standard SNS topic
  DocsUrl:
    Type: String
    Description: Where your team reads Offramp's docs folder, with no slash at the end. Each alarm links to its runbook there.
    Default: docs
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
  DetectsRecursion: !Equals [!Ref AWS::Partition, aws]
  HasHookTopic: !Not [!Equals [!Ref HookTopicArn, ""]]
  WithNetwork: !And [!Not [!Equals [!Ref SubnetIds, ""]], !Not [!Equals [!Ref SecurityGroupIds, ""]]]
  # The colons give an empty value a third field to select.
  WithWebhookParameter: !Equals [!Select [2, !Split [":", !Sub "${WebhookUrlFrom}:::"]], ssm]
  WithWebhookSecret: !Equals [!Select [2, !Split [":", !Sub "${WebhookUrlFrom}:::"]], secretsmanager]

  # Generated conditions
  WithoutShadow: !Equals [!Ref Shadow, "false"]
  WithWorkerConcurrency: !Not [!Equals [!Ref WorkerConcurrency, "0"]]
  WithPrometheusWorkspaceArns: !Not [!Equals [!Ref PrometheusWorkspaceArns, ""]]
  WithoutPrometheusWorkspaceArns: !Equals [!Ref PrometheusWorkspaceArns, ""]
  WithoutShadowWithZonalLaunch: !And [!Equals [!Ref Shadow, "false"], !Not [!Equals [!Ref ZonalLaunch, "false"]]]
  WithoutShadowWithZonalLaunchWithNodeRoleArns: !And
    - !Equals [!Ref Shadow, "false"]
    - !Not [!Equals [!Ref ZonalLaunch, "false"]]
    - !Not [!Equals [!Ref NodeRoleArns, ""]]
  WithoutShadowWithZonalLaunchWithNodeRoleArnsWithImageParameters: !And
    - !Equals [!Ref Shadow, "false"]
    - !Not [!Equals [!Ref ZonalLaunch, "false"]]
    - !Not [!Equals [!Ref NodeRoleArns, ""]]
    - !Not [!Equals [!Ref ImageParameters, ""]]
  WithoutShadowWithZonalLaunchWithNodeRoleArnsWithSharedImageParameterArn: !And
    - !Equals [!Ref Shadow, "false"]
    - !Not [!Equals [!Ref ZonalLaunch, "false"]]
    - !Not [!Equals [!Ref NodeRoleArns, ""]]
    - !Not [!Equals [!Ref SharedImageParameterArn, ""]]
  WithPermissionsBoundaryArn: !Not [!Equals [!Ref PermissionsBoundaryArn, ""]]
  WithImageParameters: !Not [!Equals [!Ref ImageParameters, ""]]
  WithSharedImageParameterArn: !Not [!Equals [!Ref SharedImageParameterArn, ""]]
  WithoutShadowWithPromoteParameters: !And [!Equals [!Ref Shadow, "false"], !Not [!Equals [!Ref PromoteParameters, ""]]]
  WithoutShadowWithNodeGroupUpdates: !And [!Equals [!Ref Shadow, "false"], !Not [!Equals [!Ref NodeGroupUpdates, "false"]]]
  WithoutShadowWithNotifyTopicArn: !And [!Equals [!Ref Shadow, "false"], !Not [!Equals [!Ref NotifyTopicArn, ""]]]
  WithoutShadowWithExtraTags: !And [!Equals [!Ref Shadow, "false"], !Not [!Equals [!Ref ExtraTags, ""]]]
  WithAlarmTopicArn: !Not [!Equals [!Ref AlarmTopicArn, ""]]
  WithDashboard: !Not [!Equals [!Ref Dashboard, "false"]]
  # End of generated conditions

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
      - WithNetwork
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
  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /offramp/${ClusterName}
      RetentionInDays: !Ref LogRetentionDays

  HookSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasHookTopic
    DependsOn: EventsQueuePolicy
    Properties:
      TopicArn: !Ref HookTopicArn
      Region: !Ref AWS::Region
      Protocol: sqs
      Endpoint: !GetAtt EventsQueue.Arn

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

  # A failed sweep is not retried, because the next one follows in a minute.
  SweeperInvokeConfig:
    Type: AWS::Lambda::EventInvokeConfig
    Properties:
      FunctionName: !Ref Sweeper
      Qualifier: $LATEST
      MaximumEventAgeInSeconds: 60
      MaximumRetryAttempts: 0

  # Generated resources

  EventsDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      MessageRetentionPeriod: 1209600

  EventsDeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref EventsDeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal:
              AWS: "*"
            Action: sqs:*
            Resource: !GetAtt EventsDeadLetters.Arn
            Condition:
              Bool:
                aws:SecureTransport: "false"
          # The policy names the rules by prefix, so that it can exist before they send their first event.
          - Effect: Allow
            Principal:
              Service: events.amazonaws.com
            Action: sqs:SendMessage
            Resource: !GetAtt EventsDeadLetters.Arn
            Condition:
              ArnLike:
                aws:SourceArn: !Sub
                  - arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/offramp-${Id}-*
                  - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]

  WakeDeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      MessageRetentionPeriod: 1209600

  WakeDeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref WakeDeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal:
              AWS: "*"
            Action: sqs:*
            Resource: !GetAtt WakeDeadLetters.Arn
            Condition:
              Bool:
                aws:SecureTransport: "false"

  EventsQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      VisibilityTimeout: 30
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt EventsDeadLetters.Arn
        maxReceiveCount: 30

  EventsQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref EventsQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal:
              AWS: "*"
            Action: sqs:*
            Resource: !GetAtt EventsQueue.Arn
            Condition:
              Bool:
                aws:SecureTransport: "false"
          # The policy names the rules by prefix, so that it can exist before they send their first event.
          - Effect: Allow
            Principal:
              Service: events.amazonaws.com
            Action: sqs:SendMessage
            Resource: !GetAtt EventsQueue.Arn
            Condition:
              ArnLike:
                aws:SourceArn: !Sub
                  - arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/offramp-${Id}-*
                  - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]
          - !If
            - HasHookTopic
            - Effect: Allow
              Principal:
                Service: sns.amazonaws.com
              Action: sqs:SendMessage
              Resource: !GetAtt EventsQueue.Arn
              Condition:
                ArnEquals:
                  aws:SourceArn: !Ref HookTopicArn
            - !Ref AWS::NoValue

  WakeQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      VisibilityTimeout: 70
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt WakeDeadLetters.Arn
        maxReceiveCount: 13

  WakeQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref WakeQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal:
              AWS: "*"
            Action: sqs:*
            Resource: !GetAtt WakeQueue.Arn
            Condition:
              Bool:
                aws:SecureTransport: "false"

  SweepQueue:
    # Admissions and notifications that should not wait for the next sweep.
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MaximumMessageSize: 262144
      VisibilityTimeout: 70
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt WakeDeadLetters.Arn
        maxReceiveCount: 13

  SweepQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref SweepQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal:
              AWS: "*"
            Action: sqs:*
            Resource: !GetAtt SweepQueue.Arn
            Condition:
              Bool:
                aws:SecureTransport: "false"

  InterruptionRule:
    # EC2's events name no cluster, so intake drops those of other instances.
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-InterruptionRule
        - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]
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
          DeadLetterConfig:
            Arn: !GetAtt EventsDeadLetters.Arn

  StateChangeRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-StateChangeRule
        - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]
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
          DeadLetterConfig:
            Arn: !GetAtt EventsDeadLetters.Arn

  HealthRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-HealthRule
        - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]
      Description: Offramp, scheduled changes and degraded hardware
      State: ENABLED
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail:
          service: [EC2]
          eventTypeCategory: [scheduledChange, issue]
          eventScopeCode:
            - anything-but: [PUBLIC]
            - exists: false
          eventRegion:
            - !Ref AWS::Region
            - exists: false
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig:
            Arn: !GetAtt EventsDeadLetters.Arn

  LifecycleRule:
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-LifecycleRule
        - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]
      Description: Offramp, lifecycle hooks
      State: ENABLED
      EventPattern:
        source: [aws.autoscaling]
        detail-type: [EC2 Instance-terminate Lifecycle Action, EC2 Instance-launch Lifecycle Action]
        detail:
          LifecycleHookName: !Split [",", !Ref Hooks]
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig:
            Arn: !GetAtt EventsDeadLetters.Arn

  CanaryRule:
    # The canary also keeps functions in a VPC from going inactive.
    Type: AWS::Events::Rule
    DependsOn: [EventsQueuePolicy, EventsDeadLettersPolicy]
    Properties:
      Name: !Sub
        - offramp-${Id}-CanaryRule
        - Id: !Select [4, !Split ["-", !Select [2, !Split [/, !Ref AWS::StackId]]]]
      Description: Offramp, canary
      State: ENABLED
      ScheduleExpression: rate(5 minutes)
      Targets:
        - Id: Target0
          Arn: !GetAtt EventsQueue.Arn
          DeadLetterConfig:
            Arn: !GetAtt EventsDeadLetters.Arn
          Input: '{"offramp":"canary"}'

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

  IntakeMapping:
    # There is no batching window, because on a quiet queue any window can add 20 s.
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref Intake
      EventSourceArn: !GetAtt EventsQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]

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

  WorkerMapping:
    # There is no batching window, because on a quiet queue any window can add 20 s.
    Type: AWS::Lambda::EventSourceMapping
    Condition: WithoutShadow
    Properties:
      FunctionName: !Ref Worker
      EventSourceArn: !GetAtt WakeQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig: !If
        - WithWorkerConcurrency
        - MaximumConcurrency: !Ref WorkerConcurrency
        - !Ref AWS::NoValue

  Sweeper:
    # A sweep may parse every pod of the cluster, and Lambda gives processor time in proportion to memory.
    Type: AWS::Serverless::Function
    Properties:
      Description: Offramp sweeper, which looks over the fleet each minute
      CodeUri: ../../target/lambda/offramp-sweeper/bootstrap.zip
      Role: !GetAtt SweepRole.Arn
      MemorySize: !Ref SweeperMemory
      Timeout: 55
      Environment:
        Variables:
          OFFRAMP_FUNCTION: sweeper
          OFFRAMP_NODE_GROUP_UPDATES: !Ref NodeGroupUpdates
          OFFRAMP_NOTIFY_TOPIC_ARN: !Ref NotifyTopicArn
          OFFRAMP_WEBHOOK_URL_FROM: !Ref WebhookUrlFrom
          OFFRAMP_WEBHOOK_FORMAT: !Ref WebhookFormat
          OFFRAMP_WEBHOOK_TEMPLATE: !Ref WebhookTemplate
          OFFRAMP_WEBHOOK_MESSAGES: !Ref WebhookMessages

  SweeperMapping:
    # There is no batching window, because on a quiet queue any window can add 20 s.
    Type: AWS::Lambda::EventSourceMapping
    Condition: WithoutShadow
    Properties:
      FunctionName: !Ref Sweeper
      EventSourceArn: !GetAtt SweepQueue.Arn
      BatchSize: 10
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig:
        MaximumConcurrency: 2

  DrainRole:
    Type: AWS::IAM::Role
    Properties:
      Description: Offramp intake and worker
      PermissionsBoundary: !If [WithPermissionsBoundaryArn, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: lambda.amazonaws.com
            Action: sts:AssumeRole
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
                - WithNetwork
                # Only Lambda's own calls lack lambda:SourceFunctionArn, so the code cannot use these actions.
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
                  Condition:
                    "Null":
                      lambda:SourceFunctionArn: "true"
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
              - !If
                - WithPrometheusWorkspaceArns
                - Sid: QueryPrometheus
                  Effect: Allow
                  Action: aps:QueryMetrics
                  Resource: !Split [",", !Ref PrometheusWorkspaceArns]
                - !Ref AWS::NoValue
              - !If
                - WithoutPrometheusWorkspaceArns
                - Sid: QueryPrometheus
                  Effect: Allow
                  Action: aps:QueryMetrics
                  Resource: !Sub arn:${AWS::Partition}:aps:${AWS::Region}:${AWS::AccountId}:workspace/*
                - !Ref AWS::NoValue
              - Sid: ReceiveEvents
                Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt EventsQueue.Arn
              - !If
                - WithoutShadow
                - Sid: SendAndReceiveWakeUps
                  Effect: Allow
                  Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                  Resource: !GetAtt WakeQueue.Arn
                - !Ref AWS::NoValue
              - !If
                - WithoutShadow
                - Sid: AskSweeper
                  Effect: Allow
                  Action: sqs:SendMessage
                  Resource: !GetAtt SweepQueue.Arn
                - !Ref AWS::NoValue
              - !If
                - WithoutShadow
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
                    StringEquals:
                      aws:ResourceTag/offramp/managed: !Ref ClusterName
                - !Ref AWS::NoValue
              - !If
                - WithoutShadow
                - Sid: ChangeManagedInstances
                  Effect: Allow
                  Action: [ec2:RebootInstances, ec2:TerminateInstances]
                  Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                  Condition:
                    StringEquals:
                      aws:ResourceTag/offramp/managed: !Ref ClusterName
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunch
                - Sid: LaunchInManagedGroups
                  Effect: Allow
                  Action: autoscaling:LaunchInstances
                  Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*
                  Condition:
                    StringEquals:
                      aws:ResourceTag/offramp/managed: !Ref ClusterName
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunch
                # LaunchInstances needs these of its caller. No tag can limit a fleet, so the role may not create one directly.
                - Sid: LetLaunchInstancesRun
                  Effect: Allow
                  Action: [ec2:CreateFleet, ec2:DescribeLaunchTemplateVersions]
                  Resource: "*"
                  Condition:
                    Bool:
                      aws:ViaAWSService: "true"
                    StringEquals:
                      aws:RequestedRegion: !Ref AWS::Region
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunchWithNodeRoleArns
                # EC2 checks this statement and the next four if the fleet runs with the caller's permissions.
                - Sid: RunNodes
                  Effect: Allow
                  Action: ec2:RunInstances
                  Resource: "*"
                  Condition:
                    Bool:
                      aws:ViaAWSService: "true"
                    StringEquals:
                      aws:RequestedRegion: !Ref AWS::Region
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunchWithNodeRoleArns
                - Sid: TagNewNodes
                  Effect: Allow
                  Action: ec2:CreateTags
                  Resource: "*"
                  Condition:
                    StringEquals:
                      ec2:CreateAction: [CreateFleet, RunInstances]
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunchWithNodeRoleArns
                - Sid: PassNodeRoles
                  Effect: Allow
                  Action: iam:PassRole
                  Resource: !Split [",", !Ref NodeRoleArns]
                  Condition:
                    StringEquals:
                      iam:PassedToService: [ec2.amazonaws.com, ec2.amazonaws.com.cn]
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunchWithNodeRoleArns
                - Sid: ResolvePublicImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunchWithNodeRoleArnsWithImageParameters
                - Sid: ResolveOwnImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${ImageParameters}
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithZonalLaunchWithNodeRoleArnsWithSharedImageParameterArn
                - Sid: ResolveSharedImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Ref SharedImageParameterArn
                - !Ref AWS::NoValue

  DrainAccess:
    # `offramp manifest` binds this Kubernetes group to its RBAC.
    Type: AWS::EKS::AccessEntry
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt DrainRole.Arn
      Type: STANDARD
      KubernetesGroups: [offramp]

  SweepRole:
    Type: AWS::IAM::Role
    Properties:
      Description: Offramp sweeper
      PermissionsBoundary: !If [WithPermissionsBoundaryArn, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: lambda.amazonaws.com
            Action: sts:AssumeRole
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
                - WithNetwork
                # Only Lambda's own calls lack lambda:SourceFunctionArn, so the code cannot use these actions.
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
                  Condition:
                    "Null":
                      lambda:SourceFunctionArn: "true"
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
              # Reading composite alarms and listing ARC's resources cannot be limited to a resource.
              - Sid: ReadSignals
                Effect: Allow
                Action: [arc-zonal-shift:ListManagedResources, cloudwatch:DescribeAlarms]
                Resource: "*"
              - !If
                - WithPrometheusWorkspaceArns
                - Sid: QueryPrometheus
                  Effect: Allow
                  Action: aps:QueryMetrics
                  Resource: !Split [",", !Ref PrometheusWorkspaceArns]
                - !Ref AWS::NoValue
              - !If
                - WithoutPrometheusWorkspaceArns
                - Sid: QueryPrometheus
                  Effect: Allow
                  Action: aps:QueryMetrics
                  Resource: !Sub arn:${AWS::Partition}:aps:${AWS::Region}:${AWS::AccountId}:workspace/*
                - !Ref AWS::NoValue
              # EC2 needs this of a caller that asks it to resolve a launch template's `resolve:ssm:` AMI.
              - Sid: ResolvePublicImages
                Effect: Allow
                Action: ssm:GetParameters
                Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
              - !If
                - WithImageParameters
                - Sid: ResolveOwnImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${ImageParameters}
                - !Ref AWS::NoValue
              - !If
                - WithSharedImageParameterArn
                - Sid: ResolveSharedImages
                  Effect: Allow
                  Action: ssm:GetParameters
                  Resource: !Ref SharedImageParameterArn
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithPromoteParameters
                - Sid: PromoteImages
                  Effect: Allow
                  Action: ssm:PutParameter
                  Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter${PromoteParameters}
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithPromoteParameters
                # Parameter Store looks up an AMI as its caller before it stores the id.
                - Sid: ValidatePromotedImages
                  Effect: Allow
                  Action: ec2:DescribeImages
                  Resource: "*"
                - !Ref AWS::NoValue
              - Sid: ReadNodeGroups
                Effect: Allow
                Action: eks:DescribeNodegroup
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/${ClusterName}/*/*
              - !If
                - WithoutShadowWithNodeGroupUpdates
                # Offramp's tag is on the Auto Scaling group and not on the node group, so only the code can check it.
                - Sid: UpdateNodeGroups
                  Effect: Allow
                  Action: [eks:DescribeUpdate, eks:UpdateNodegroupVersion]
                  Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/${ClusterName}/*/*
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithNodeGroupUpdates
                # EKS checks this statement and the next on whoever updates a group that has a launch template.
                - Sid: LetEksUseTemplates
                  Effect: Allow
                  Action: ec2:RunInstances
                  Resource: "*"
                  Condition:
                    Bool:
                      aws:ViaAWSService: "true"
                    StringEquals:
                      aws:RequestedRegion: !Ref AWS::Region
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithNodeGroupUpdates
                - Sid: LetTemplatesTag
                  Effect: Allow
                  Action: ec2:CreateTags
                  Resource: "*"
                  Condition:
                    StringEquals:
                      ec2:CreateAction: RunInstances
                - !Ref AWS::NoValue
              - !If
                - WithoutShadow
                - Sid: SendWakeUps
                  Effect: Allow
                  Action: sqs:SendMessage
                  Resource: !GetAtt WakeQueue.Arn
                - !Ref AWS::NoValue
              - !If
                - WithoutShadow
                - Sid: SendAndReceiveSweepRequests
                  Effect: Allow
                  Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                  Resource: !GetAtt SweepQueue.Arn
                - !Ref AWS::NoValue
              - !If
                - WithoutShadowWithNotifyTopicArn
                - Sid: Notify
                  Effect: Allow
                  Action: sns:Publish
                  Resource: !Ref NotifyTopicArn
                - !Ref AWS::NoValue
              - !If
                - WithWebhookParameter
                - Sid: ReadWebhookParameter
                  Effect: Allow
                  Action: ssm:GetParameter
                  Resource: !Ref WebhookUrlFrom
                - !Ref AWS::NoValue
              - !If
                - WithWebhookSecret
                - Sid: ReadWebhookSecret
                  Effect: Allow
                  Action: secretsmanager:GetSecretValue
                  Resource: !Ref WebhookUrlFrom
                - !Ref AWS::NoValue

  SweepAccess:
    # `offramp manifest` binds this Kubernetes group to its RBAC.
    Type: AWS::EKS::AccessEntry
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt SweepRole.Arn
      Type: STANDARD
      KubernetesGroups: [offramp]

  ExtraTagsPolicy:
    # An extra tag may be on instances only, or in every cluster. So IAM checks the cluster's tags, and the functions check the extra one.
    Type: AWS::IAM::ManagedPolicy
    Condition: WithoutShadowWithExtraTags
    Properties:
      Description: Offramp, changes to groups and instances that carry the cluster's own tag
      Roles: [!Ref DrainRole]
      PolicyDocument: !Sub |
        {"Version":"2012-10-17","Statement":[
          {"Effect":"Allow","Action":["autoscaling:CompleteLifecycleAction","autoscaling:RecordLifecycleActionHeartbeat","autoscaling:SetDesiredCapacity","autoscaling:TerminateInstanceInAutoScalingGroup","autoscaling:UpdateAutoScalingGroup"],
           "Resource":"arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*",
           "Condition":{"Null":{"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}":"false"},"StringEqualsIfExists":{"aws:ResourceTag/offramp/managed":"${ClusterName}"}}},
          {"Effect":"Allow","Action":["autoscaling:CompleteLifecycleAction","autoscaling:RecordLifecycleActionHeartbeat","autoscaling:SetDesiredCapacity","autoscaling:TerminateInstanceInAutoScalingGroup","autoscaling:UpdateAutoScalingGroup"],
           "Resource":"arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*",
           "Condition":{"StringEquals":{"aws:ResourceTag/eks:cluster-name":"${ClusterName}"},"StringEqualsIfExists":{"aws:ResourceTag/offramp/managed":"${ClusterName}"}}},
          {"Effect":"Allow","Action":["ec2:RebootInstances","ec2:TerminateInstances"],
           "Resource":"arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition":{"Null":{"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}":"false"},"StringEqualsIfExists":{"aws:ResourceTag/offramp/managed":"${ClusterName}"}}},
          {"Effect":"Allow","Action":["ec2:RebootInstances","ec2:TerminateInstances"],
           "Resource":"arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition":{"StringEquals":{"aws:ResourceTag/eks:cluster-name":"${ClusterName}"},"StringEqualsIfExists":{"aws:ResourceTag/offramp/managed":"${ClusterName}"}}},
          {"Effect":"Allow","Action":["ec2:RebootInstances","ec2:TerminateInstances"],
           "Resource":"arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition":{"StringEquals":{"aws:ResourceTag/aws:eks:cluster-name":"${ClusterName}"},"StringEqualsIfExists":{"aws:ResourceTag/offramp/managed":"${ClusterName}"}}},
          {"Effect":"Allow","Action":["ec2:RebootInstances","ec2:TerminateInstances"],
           "Resource":"arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
           "Condition":{"StringEquals":{"aws:ResourceTag/eks:eks-cluster-name":"${ClusterName}"},"StringEqualsIfExists":{"aws:ResourceTag/offramp/managed":"${ClusterName}"}}}
        ]}

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub offramp-${ClusterName}-DeadLetters
      AlarmDescription: !Sub "Offramp could not handle an event, which now lies in a dead-letter queue. Read it there, and see whether its node needs a drain. Runbook: ${DocsUrl}/alarms.md#deadletters"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Metrics:
        - Id: expr_1
          Expression: SUM(METRICS())
          ReturnData: true
        - Id: events
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions:
                - Name: QueueName
                  Value: !GetAtt EventsDeadLetters.QueueName
            Period: 300
            Stat: Maximum
        - Id: wake
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions:
                - Name: QueueName
                  Value: !GetAtt WakeDeadLetters.QueueName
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
      AlarmDescription: !Sub "One of Offramp's Lambda functions has been crashing or timing out for 10 minutes. Run `offramp doctor --cluster ${ClusterName}`. Runbook: ${DocsUrl}/alarms.md#functionerrors"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Metrics:
        - Id: expr_1
          Expression: SUM(METRICS())
          ReturnData: true
        - Id: intake
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions:
                - Name: FunctionName
                  Value: !Ref Intake
            Period: 300
            Stat: Sum
        - Id: worker
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions:
                - Name: FunctionName
                  Value: !Ref Worker
            Period: 300
            Stat: Sum
        - Id: sweeper
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions:
                - Name: FunctionName
                  Value: !Ref Sweeper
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
      AlarmDescription: !Sub "No test event has reached Offramp for 15 minutes, so spot interruptions and scale-ins may go undrained. Run `offramp doctor --cluster ${ClusterName}`. Runbook: ${DocsUrl}/alarms.md#silentcanary"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: Canary
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "Offramp's check of the fleet, due each minute, has not finished for 10 minutes, so repairs, Rolls and notifications have stopped. Run `offramp doctor --cluster ${ClusterName}`. Runbook: ${DocsUrl}/alarms.md#silentsweeper"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: ClusterUnreachable
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "Offramp has not reached the Kubernetes API for 5 minutes, so it can drain no node. Run `offramp doctor --cluster ${ClusterName}`. Runbook: ${DocsUrl}/alarms.md#clusterunreachable"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: ClusterUnreachable
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "A drain has been blocked for 15 minutes. `offramp status` names the pod and the fix. Runbook: ${DocsUrl}/alarms.md#stuckdrain"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: StuckDrains
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "An unhealthy node has been due for repair for 30 minutes, and nothing is repairing it. `offramp status` says why. Runbook: ${DocsUrl}/alarms.md#unrepairednode"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: UnrepairedNodes
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "An instance went down with pods still on it. `offramp history` names them. Runbook: ${DocsUrl}/alarms.md#undrainedtermination"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: UndrainedTerminations
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "An instance was terminated after pods were stopped by force, or a local volume was lost with it. `offramp history` names them. Runbook: ${DocsUrl}/alarms.md#forcedtermination"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: ForcedTerminations
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "Offramp cannot read a Retirement or Roll, so the work on it has stopped. `offramp status` names it and the fix. Runbook: ${DocsUrl}/alarms.md#unreadableobject"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: UnreadableObjects
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "Offramp has stopped repairs, because too many nodes are unhealthy or new ones fail to join. `offramp status` says which. Runbook: ${DocsUrl}/alarms.md#braketripped"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: BrakesTripped
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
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
      AlarmDescription: !Sub "Offramp could not deliver a notification. The sweeper's log has its text and the reason. Runbook: ${DocsUrl}/alarms.md#notificationfailures"
      AlarmActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [WithAlarmTopicArn, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      Namespace: Offramp
      MetricName: NotificationFailures
      Dimensions:
        - Name: Cluster
          Value: !Ref ClusterName
      Statistic: Sum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching

  MetricsDashboard:
    Type: AWS::CloudWatch::Dashboard
    Condition: WithDashboard
    Properties:
      DashboardName: !Sub offramp-${ClusterName}-${AWS::Region}
      DashboardBody: !Sub |
        {"widgets":[
          {"type":"metric","width":8,"height":6,"properties":{"title":"Retirements by cause and outcome","region":"${AWS::Region}","stat":"Sum","period":300,
           "metrics":[[{"id":"retirements","expression":"SEARCH('{Offramp,Cluster,Cause,Outcome} MetricName=\"Retirements\" Cluster=\"${ClusterName}\"', 'Sum')"}]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Under way","region":"${AWS::Region}","stat":"Maximum","period":300,
           "metrics":[["Offramp","ActiveRetirements","Cluster","${ClusterName}"],
           ["Offramp","BlockedDrains","Cluster","${ClusterName}"],
           ["Offramp","StuckDrains","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Nodes","region":"${AWS::Region}","stat":"Maximum","period":300,
           "metrics":[["Offramp","UnhealthyNodes","Cluster","${ClusterName}"],
           ["Offramp","UnrepairedNodes","Cluster","${ClusterName}"],
           ["Offramp","EmptyNodes","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Event to first eviction, p90","region":"${AWS::Region}","stat":"p90","period":300,
           "metrics":[["Offramp","FirstEvictionSeconds","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Drain time, p90","region":"${AWS::Region}","stat":"p90","period":300,
           "metrics":[["Offramp","DrainSeconds","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Forced and undrained","region":"${AWS::Region}","stat":"Sum","period":300,
           "metrics":[["Offramp","PodsForced","Cluster","${ClusterName}"],
           ["Offramp","ForcedTerminations","Cluster","${ClusterName}"],
           ["Offramp","UndrainedTerminations","Cluster","${ClusterName}"],
           ["Offramp","LocalVolumesLost","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Circuit breakers and reach","region":"${AWS::Region}","stat":"Maximum","period":300,
           "metrics":[["Offramp","BrakesTripped","Cluster","${ClusterName}"],
           ["Offramp","UnreadableObjects","Cluster","${ClusterName}"],
           ["Offramp","ClusterUnreachable","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Canaries and failed notifications","region":"${AWS::Region}","stat":"Sum","period":300,
           "metrics":[["Offramp","Canary","Cluster","${ClusterName}"],
           ["Offramp","NotificationFailures","Cluster","${ClusterName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Function errors","region":"${AWS::Region}","stat":"Sum","period":300,
           "metrics":[["AWS/Lambda","Errors","FunctionName","${Intake}"],
           ["AWS/Lambda","Errors","FunctionName","${Worker}"],
           ["AWS/Lambda","Errors","FunctionName","${Sweeper}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Function throttles","region":"${AWS::Region}","stat":"Sum","period":300,
           "metrics":[["AWS/Lambda","Throttles","FunctionName","${Intake}"],
           ["AWS/Lambda","Throttles","FunctionName","${Worker}"],
           ["AWS/Lambda","Throttles","FunctionName","${Sweeper}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Oldest message, seconds","region":"${AWS::Region}","stat":"Maximum","period":300,
           "metrics":[["AWS/SQS","ApproximateAgeOfOldestMessage","QueueName","${EventsQueue.QueueName}"],
           ["AWS/SQS","ApproximateAgeOfOldestMessage","QueueName","${WakeQueue.QueueName}"]]}},
          {"type":"metric","width":8,"height":6,"properties":{"title":"Dead letters","region":"${AWS::Region}","stat":"Maximum","period":300,
           "metrics":[["AWS/SQS","ApproximateNumberOfMessagesVisible","QueueName","${EventsDeadLetters.QueueName}"],
           ["AWS/SQS","ApproximateNumberOfMessagesVisible","QueueName","${WakeDeadLetters.QueueName}"]]}}
        ]}

  # End of generated resources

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
