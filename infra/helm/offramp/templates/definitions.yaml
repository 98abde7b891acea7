{{- /* Generated from the source of `offramp manifest`. */}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: retirements.offramp.internal
  labels:
    app.kubernetes.io/name: offramp
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: offramp.internal
  scope: Cluster
  names:
    kind: Retirement
    plural: retirements
    singular: retirement
    categories:
    - offramp
    - offramp-schema-3
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .status.node
    - name: Cause
      type: string
      jsonPath: .status.cause
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Remaining
      type: integer
      jsonPath: .status.drain.remaining
    - name: Blocker
      type: string
      jsonPath: .status.blockers[0].reason
    - name: Group
      type: string
      jsonPath: .status.group
      priority: 1
    - name: Deadline
      type: string
      jsonPath: .status.deadline
      priority: 1
    - name: Outcome
      type: string
      jsonPath: .status.outcome
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        description: One EC2 instance's way out of the cluster. It is named by the instance's id.
        properties:
          spec:
            type: object
            properties:
              requestedAt:
                type: string
                format: date-time
                description: Set or change this to ask for the node's retirement.
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])$
              requestedBy:
                type: object
                properties:
                  user:
                    type: string
                    description: As `kubectl auth whoami` gives it.
                    minLength: 1
                    maxLength: 512
                  at:
                    type: string
                    format: date-time
                    description: The `requestedAt` that this user set. A request with another time has no name.
                    pattern: >-
                      ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])$
                required:
                - user
                - at
                description: Who set `requestedAt`. The admission policy refuses any name but the caller's.
              reason:
                type: string
                description: Why, for the timeline.
                maxLength: 1000
              cancelledAt:
                type: string
                format: date-time
                description: Set or change this to cancel the voluntary causes and undo what they did.
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])$
            description: >-
              What people ask for. Only the functions may write the status, so nobody else
              can claim an involuntary cause.
          status:
            type: object
            properties:
              phase:
                type: string
                enum:
                - Queued
                - Joining
                - Repairing
                - Replacing
                - Draining
                - Kept
                - Assisting
                - Terminating
                - Undoing
                - Finished
              cause:
                type: string
                enum:
                - Spot
                - CapacityReservation
                - TerminateHook
                - InstanceDown
                - Surplus
                - Repair
                - Manual
                - Health
                - Rebalance
                - Roll
                - Empty
                - LaunchHook
                - OtherDrain
                description: The most pressing of `causes`.
              message:
                type: string
                description: The first blocker or the result, in a sentence.
              conditions:
                type: array
                items:
                  description: A standard Kubernetes condition.
                  type: object
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                description: "`Drained`, `Blocked` and `Finished`, for `kubectl wait`."
              node:
                type: string
              group:
                type: string
                description: Its Auto Scaling group, or its Karpenter NodePool.
              groupKind:
                type: string
                enum:
                - AutoScalingGroup
                - NodePool
                description: "Which of the two `group` is. Absent: an Auto Scaling group."
              bootId:
                type: string
                description: The node's boot id when the attempt began.
              causes:
                type: array
                items:
                  description: A reason for an instance to leave.
                  type: object
                  properties:
                    kind:
                      description: Listed from the most pressing to the least.
                      type: string
                      enum:
                      - Spot
                      - CapacityReservation
                      - TerminateHook
                      - InstanceDown
                      - Surplus
                      - Repair
                      - Manual
                      - Health
                      - Rebalance
                      - Roll
                      - Empty
                      - LaunchHook
                      - OtherDrain
                    key:
                      description: "Tells causes of one kind apart: a hook's name, a Health event, a Roll's name, a fault."
                      type: string
                    at:
                      description: When it arose.
                      type: string
                      format: date-time
                    deadline:
                      description: >-
                        When the instance goes, when a hook gets its answer, or when a maintenance
                        window opens.
                      type: string
                      format: date-time
                    detail:
                      description: A Health event's code, a person's reason, or what is wrong with the node.
                      type: string
                    by:
                      description: Who made a manual request, if known.
                      type: string
                    hook:
                      description: A lifecycle action that waits for Offramp.
                      type: object
                      properties:
                        group:
                          type: string
                        token:
                          type: string
                        destination:
                          description: "Where an instance goes after its hook. Older events name none: a launch then goes to the group, a termination to EC2."
                          type: string
                          enum:
                          - WarmPool
                          - Ec2
                          - Group
                        seenAt:
                          description: When Offramp first saw it waiting. The time for a drain counts from then.
                          type: string
                          format: date-time
                        terms:
                          description: Absent until the hook could be described.
                          type: object
                          properties:
                            heartbeatTimeout:
                              type: string
                              minLength: 2
                              pattern: ^([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                            globalTimeout:
                              description: The longest that heartbeats can hold the instance.
                              type: string
                              minLength: 2
                              pattern: ^([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                            retains:
                              description: ABANDON keeps the instance running.
                              type: boolean
                            shared:
                              description: Another party has a hook on the same transition, which ABANDON would cut short.
                              type: boolean
                          required:
                          - heartbeatTimeout
                          - globalTimeout
                          - retains
                          - shared
                        heartbeatAt:
                          type: string
                          format: date-time
                        result:
                          description: Stored before it is sent.
                          type: string
                          enum:
                          - CONTINUE
                          - ABANDON
                        settledAt:
                          description: When Auto Scaling took the answer, or said that it no longer waits.
                          type: string
                          format: date-time
                      required:
                      - group
                      - destination
                    to:
                      description: >-
                        Where the replacement comes from, if a Roll moves the node to another group or
                        NodePool.
                      type: object
                      properties:
                        group:
                          description: An Auto Scaling group, or an EKS managed node group.
                          type: string
                          minLength: 1
                          maxLength: 255
                        nodePool:
                          description: A Karpenter NodePool.
                          type: string
                          minLength: 1
                          maxLength: 253
                  required:
                  - kind
                  - at
              blockers:
                type: array
                items:
                  type: object
                  properties:
                    reason:
                      type: string
                      enum:
                      - ClusterUnreadable
                      - CloudUnreadable
                      - PdbNeverAllows
                      - PdbsOverlap
                      - PdbHeldByUnreadyPods
                      - ReplacementUnschedulable
                      - EvictionForbidden
                      - WebhookRefuses
                      - EvictionUnanswered
                      - Finalizer
                      - KubeletDead
                      - DoNotDisrupt
                      - LocalVolume
                      - PodsKeepReturning
                      - LastReadyPod
                      - StartNewFirstRefused
                      - NotRunAgain
                      - NoRoom
                      - ImageFailed
                      - NoNodeInZone
                      - LastHealthyTarget
                      - GroupSuspended
                      - CallRefused
                      - PdbProgressing
                      - OperatorMoving
                      - EvictionFailed
                      - Throttled
                      - NamespaceTerminating
                      - PodStopping
                      - CriticalGoesLast
                      - LowerOrderFirst
                      - ReplicaStarting
                      - NewNodeUnproven
                      - NodeNotReady
                      - PodCompleting
                      - WorkloadRecovering
                      - KeptForSoak
                      - Held
                      - NodeJoining
                      - ReplacementJoining
                      - CapacityBusy
                      - TrafficStopping
                      - TargetDraining
                      - VolumeAttached
                      - FlushDelay
                      - RepairSettling
                      - EmptyRecheck
                      - InstanceLeaving
                      - ReportOnly
                      - SwitchedOff
                      - NotDue
                      - Paused
                      - Teardown
                      - OutsideWindow
                      - HeldByPause
                      - GateClosed
                      - ZonalShift
                      - RollStage
                      - BudgetFull
                      - PoolBudget
                      - Brake
                      - GroupUpdating
                      - NotInService
                      - MinimumSize
                      - ScaleInProtected
                      - TooYoung
                      - PendingPods
                      - SweepLimit
                      - NoGroup
                    pod:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    owner:
                      type: object
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                      required:
                      - kind
                      - name
                    pdbs:
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            type: string
                          rule:
                            description: "Such as `minAvailable: 1`."
                            type: string
                          expected:
                            type: integer
                            format: int64
                            minimum: 0
                          healthy:
                            type: integer
                            format: int64
                            minimum: 0
                          desiredHealthy:
                            type: integer
                            format: int64
                            minimum: 0
                          allowed:
                            type: integer
                            format: int64
                            minimum: 0
                          syncFailed:
                            description: Its controller cannot count its pods, so the counts are out of date.
                            type: boolean
                        required:
                        - name
                        - rule
                        - expected
                        - healthy
                        - desiredHealthy
                        - allowed
                    detail:
                      description: The annotation, volume, limit or message at issue. It may be outside text.
                      type: string
                    next:
                      description: What happens if nothing changes.
                      type: object
                      properties:
                        step:
                          type: string
                          enum:
                          - LastCall
                          - DeleteUnready
                          - InstanceGoes
                          - AnswerHook
                          - GiveUp
                          - LeaveCordoned
                          - GoOn
                          - Start
                          - Evict
                          - ReportUnrecovered
                        at:
                          type: string
                          format: date-time
                      required:
                      - step
                      - at
                  required:
                  - reason
              blockedSince:
                type: string
                format: date-time
                description: Since when something that needs a person has been in the way.
              deadline:
                type: string
                format: date-time
                description: The earliest forced deadline.
              startedAt:
                type: string
                format: date-time
                description: "When work began: on admission, or on an involuntary cause."
              admittedFor:
                type: string
                enum:
                - Spot
                - CapacityReservation
                - TerminateHook
                - InstanceDown
                - Surplus
                - Repair
                - Manual
                - Health
                - Rebalance
                - Roll
                - Empty
                - LaunchHook
                - OtherDrain
                description: >-
                  The voluntary cause for which a sweep admitted it. While set and unfinished, it
                  holds a place in the budget.
              budgetPlace:
                type: string
                enum:
                - Awaited
                - PassedOn
                description: "Set while it holds none all the same: `Awaited` while its replacement boots ahead, and `PassedOn` once the moved pods serve."
              capacity:
                type: object
                properties:
                  group:
                    type: string
                    description: The Auto Scaling group, or the NodePool if there is a `nodeClaim`.
                  nodeClaim:
                    type: string
                    description: The NodeClaim that was created for the replacement.
                  raise:
                    type: string
                    enum:
                    - Pending
                    - Intended
                    - Confirmed
                    - Unconfirmed
                    - Returning
                    - Returned
                    description: The fate of one raise of the desired capacity.
                  changedAt:
                    type: string
                    format: date-time
                    description: When any of this last changed.
                  desiredBefore:
                    type: integer
                    format: int64
                    minimum: 0
                    description: >-
                      The desired capacity just before the latest write. It is evidence, and never
                      written back.
                  desiredUnraised:
                    type: integer
                    format: int64
                    minimum: 0
                    description: >-
                      The desired capacity without any raise of ours, when this one was made. If that
                      has fallen, someone else has shrunk the group.
                  maxBefore:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The maximum just before the latest write to it.
                  maxUnlifted:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The maximum without any raise of ours, below which it is never lowered.
                  lift:
                    type: string
                    enum:
                    - None
                    - Lifted
                    - Lowering
                    description: How far one raise of the group's maximum has come.
                  known:
                    type: array
                    items:
                      description: >-
                        An EC2 instance id. It is checked on the way in, since it becomes an object's
                        name and an API filter.
                      type: string
                    description: Members that were there before, and so are no replacement.
                  replacement:
                    type: string
                    description: >-
                      An EC2 instance id. It is checked on the way in, since it becomes an object's
                      name and an API filter.
                  replacementNode:
                    type: string
                  handedTo:
                    type: string
                    description: >-
                      The instance by whose termination the capacity is given back, if not the one
                      that was to be replaced.
                  zonalLaunch:
                    type: object
                    properties:
                      zone:
                        type: string
                      clientToken:
                        type: string
                        description: Absent while only the group's maximum is being raised to make room.
                      instance:
                        type: string
                        description: >-
                          An EC2 instance id. It is checked on the way in, since it becomes an object's
                          name and an API filter.
                    required:
                    - zone
                    description: A replacement that is launched into the old node's zone.
                required:
                - group
                - raise
                - changedAt
                - desiredBefore
                - maxBefore
                - maxUnlifted
                - lift
                description: The instance that was added to a group to take over from this one.
              rung:
                type: object
                properties:
                  index:
                    type: integer
                    format: int64
                    minimum: 0
                  triedAt:
                    type: string
                    format: date-time
                required:
                - index
                description: The step of `repair.actions` that is being tried.
              drain:
                type: object
                properties:
                  startedAt:
                    type: string
                    format: date-time
                    description: When the node was cordoned and taken out of the load balancers.
                  progressAt:
                    type: string
                    format: date-time
                    description: When a pod was last evicted or left.
                  pods:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The pods that have had to leave.
                  remaining:
                    type: integer
                    format: int64
                    minimum: 0
                    description: Those still there.
                  remainingPods:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: The first few of those.
                  latecomers:
                    type: integer
                    format: int64
                    minimum: 0
                    description: How many of those came after the cordon. Their going is no progress.
                  forced:
                    type: integer
                    format: int64
                    minimum: 0
                    description: How many were deleted past their PDB.
                  deletedPods:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: The pods that were deleted past their PDB.
                  sparedPods:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: The pods that were to be deleted past their PDB, and were evicted after all.
                  disruptedPods:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: >-
                      The pods that were stopped although they are annotated do-not-disrupt, were
                      waited for to complete, or would not be run again.
                  lostPods:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: The pods that were still on the machine when it went or was let go.
                  localVolumes:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: >-
                      The claims whose volumes exist only on this machine. Absent until that could be
                      read.
                  firstEvictionAt:
                    type: string
                    format: date-time
                  askedAt:
                    type: string
                    format: date-time
                    description: >-
                      When evictions were last asked for under PDBs that never allow one, for an
                      operator's webhook to see.
                  drainedAt:
                    type: string
                    format: date-time
                    description: When a fresh read showed that the last pod had left.
                  cutShort:
                    type: boolean
                    description: The machine went, or its hook was released, while pods were still there.
                  nodeChanged:
                    type: boolean
                    description: The instance registered as another Node while pods were still on the first.
                  shutDown:
                    type: boolean
                    description: The machine shut down, and its kubelet stopped pods that had not been evicted.
                  leftSchedulable:
                    type: boolean
                    description: The node is not known to be cordoned, so pods may come to it.
                  lastCall:
                    type: boolean
                    description: >-
                      Last call has begun. What leaves after that is no progress, so it cannot put a
                      deadline off.
                  deadNode:
                    type: boolean
                    description: Its kubelet was dead, so its pods could not be waited for.
                  deregistered:
                    type: boolean
                    description: No load balancer has the instance as a target, or none any more.
                  claims:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: Claims of the pods that had to leave, whose volumes are waited for.
                  ephemeralClaims:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: Those of `claims` that go with their pod.
                  hostPaths:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: >-
                      The directories of the node that StatefulSets' pods wrote to, each named
                      `POD:PATH`.
                  pdbVersions:
                    type: array
                    items:
                      type: string
                    description: >-
                      In teardown, the versions of the PDBs that were making progress at the last
                      look.
                  returns:
                    type: object
                    additionalProperties:
                      type: integer
                      format: int64
                      minimum: 0
                    description: Evictions of pods that came after the cordon, by owner.
                  withoutOverlap:
                    type: array
                    items:
                      description: The name of a namespaced object.
                      type: object
                      properties:
                        namespace:
                          type: string
                        name:
                          type: string
                      required:
                      - namespace
                      - name
                    description: >-
                      The Deployments for which a new pod could not be started first, so that their
                      pods move the plain way.
                required:
                - startedAt
                - progressAt
              recovery:
                type: object
                properties:
                  workloads:
                    type: array
                    items:
                      description: A workload as it was before its pods were evicted.
                      type: object
                      properties:
                        namespace:
                          type: string
                        kind:
                          type: string
                        name:
                          type: string
                        apiVersion:
                          type: string
                        ready:
                          description: How many of its pods were Ready.
                          type: integer
                          format: int64
                          minimum: 0
                        onNode:
                          description: How many of those were on this node.
                          type: integer
                          format: int64
                          minimum: 0
                        revisions:
                          description: The template revisions of those. A pod of another is part of a rollout.
                          type: array
                          items:
                            type: string
                      required:
                      - namespace
                      - kind
                      - name
                      - apiVersion
                      - ready
                      - onNode
                  waitingSince:
                    type: string
                    format: date-time
                    description: When the wait began, if the instance had to go first.
                  settledAt:
                    type: string
                    format: date-time
                    description: When they were last seen to have settled, all at the same time.
                  failure:
                    type: string
                    description: Which workload did not recover in time, and why.
                  kept:
                    type: boolean
                    description: >-
                      The drained node stays through a Roll's soak, so that the pods can come back to
                      it.
                description: >-
                  The workloads that a drain moves, which a voluntary retirement waits to see
                  serving again.
              failedImage:
                type: object
                properties:
                  at:
                    type: string
                    format: date-time
                  why:
                    type: string
                    description: Which workload did not recover, and why.
                  replacement:
                    type: string
                    description: The instance that was launched for the pods.
                  launch:
                    type: string
                    description: What the group launched then. A sweep fills it in.
                  pool:
                    type: object
                    properties:
                      group:
                        type: string
                        description: An Auto Scaling group, or an EKS managed node group.
                        minLength: 1
                        maxLength: 255
                      nodePool:
                        type: string
                        description: A Karpenter NodePool.
                        minLength: 1
                        maxLength: 253
                    description: The group or NodePool that launched it, if not the old instance's own.
                required:
                - at
                - why
                description: >-
                  A recovery has failed, so nothing voluntary launches the same into the group
                  until that changes or a person resumes.
              launchFallback:
                type: string
                enum:
                - WithoutLaunchInstances
                - AnyZone
                - DrainFirst
                description: What is done instead, after a way to launch the replacement has failed.
              completionWaitSince:
                type: string
                format: date-time
                description: When its turn came, and it stayed in the queue for pods to complete.
              extraReplicas:
                type: array
                items:
                  description: The name of a namespaced object.
                  type: object
                  properties:
                    namespace:
                      type: string
                    name:
                      type: string
                  required:
                  - namespace
                  - name
                description: Deployments that may have an extra replica of ours.
              termination:
                type: object
                properties:
                  at:
                    type: string
                    format: date-time
                  decrement:
                    type: boolean
                  confirmed:
                    type: boolean
                required:
                - at
                - decrement
                - confirmed
              terminatingAt:
                type: string
                format: date-time
                description: >-
                  Since when the instance has been on its way down, by Offramp's call or someone
                  else's.
              failing:
                type: array
                items:
                  description: A call that has failed each time since then.
                  type: object
                  properties:
                    call:
                      type: string
                      enum:
                      - Terminate
                      - ScaleDownGroup
                      - ScaleDownDeployment
                      - RestoreNode
                      - RestoreReplacementNode
                      - LowerMaxSize
                    since:
                      type: string
                      format: date-time
                  required:
                  - call
                  - since
                description: Calls that keep failing. Each is tried for 30 minutes.
              joinFailed:
                type: boolean
                description: The instance, or the replacement launched for it, never became a Ready node.
              nodelessAt:
                type: string
                format: date-time
                description: When the instance was last seen running without a Node.
              unreadySince:
                type: string
                format: date-time
                description: >-
                  Since when the Node has not been steadily Ready. Its condition's own time
                  restarts whenever it flaps.
              outcome:
                type: string
                enum:
                - Drained
                - Forced
                - Undrained
                - Unrecovered
                - LeftCordoned
                - Joined
                - NeverJoined
                - Survived
                - Recovered
                - Cancelled
                - GaveUp
                - Reported
                description: How it ends. Decided first; `finishedAt` follows once everything is put back.
              outcomeAt:
                type: string
                format: date-time
                description: When the outcome was decided.
              outcomeReason:
                type: string
                description: Why it ends that way.
              finishedAt:
                type: string
                format: date-time
              timeline:
                type: array
                items:
                  description: >-
                    One thing that happened to a retirement. Logs, Events, metrics and
                    notifications all come from these.
                  type: object
                  properties:
                    number:
                      description: Counts up over the life of the record.
                      type: integer
                      format: int64
                      minimum: 0
                    at:
                      type: string
                      format: date-time
                    kind:
                      type: string
                      enum:
                      - CauseAdded
                      - CauseEnded
                      - Finding
                      - Waiting
                      - Started
                      - CapacityRaised
                      - ReplacementReady
                      - Rebooted
                      - Cordoned
                      - Evicting
                      - Blocked
                      - Remedy
                      - Forced
                      - Drained
                      - WorkloadsReady
                      - HookAnswered
                      - Terminating
                      - OutOfService
                      - Undone
                      - Warning
                      - Finished
                    message:
                      type: string
                    pods:
                      description: How many pods it concerns, for `Evicting` and `Forced`.
                      type: integer
                      format: int64
                      minimum: 0
                    cause:
                      description: >-
                        The cause that it is about, or else the retirement's most pressing one at the
                        time.
                      type: string
                      enum:
                      - Spot
                      - CapacityReservation
                      - TerminateHook
                      - InstanceDown
                      - Surplus
                      - Repair
                      - Manual
                      - Health
                      - Rebalance
                      - Roll
                      - Empty
                      - LaunchHook
                      - OtherDrain
                    outcome:
                      description: For `Finished`.
                      type: string
                      enum:
                      - Drained
                      - Forced
                      - Undrained
                      - Unrecovered
                      - LeftCordoned
                      - Joined
                      - NeverJoined
                      - Survived
                      - Recovered
                      - Cancelled
                      - GaveUp
                      - Reported
                  required:
                  - number
                  - at
                  - kind
                  - message
                description: The latest entries, earlier attempts' included.
              pods:
                type: array
                items:
                  description: A pod that was on the node during a drain.
                  type: object
                  properties:
                    namespace:
                      type: string
                    name:
                      type: string
                    uid:
                      type: string
                    owner:
                      type: object
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                      required:
                      - kind
                      - name
                    cause:
                      description: The retirement's most pressing cause when the pod was stopped.
                      type: string
                      enum:
                      - Spot
                      - CapacityReservation
                      - TerminateHook
                      - InstanceDown
                      - Surplus
                      - Repair
                      - Manual
                      - Health
                      - Rebalance
                      - Roll
                      - Empty
                      - LaunchHook
                      - OtherDrain
                    seenAt:
                      description: When the drain first saw it.
                      type: string
                      format: date-time
                    heldBy:
                      description: What last kept it on the node.
                      type: string
                      enum:
                      - ClusterUnreadable
                      - CloudUnreadable
                      - PdbNeverAllows
                      - PdbsOverlap
                      - PdbHeldByUnreadyPods
                      - ReplacementUnschedulable
                      - EvictionForbidden
                      - WebhookRefuses
                      - EvictionUnanswered
                      - Finalizer
                      - KubeletDead
                      - DoNotDisrupt
                      - LocalVolume
                      - PodsKeepReturning
                      - LastReadyPod
                      - StartNewFirstRefused
                      - NotRunAgain
                      - NoRoom
                      - ImageFailed
                      - NoNodeInZone
                      - LastHealthyTarget
                      - GroupSuspended
                      - CallRefused
                      - PdbProgressing
                      - OperatorMoving
                      - EvictionFailed
                      - Throttled
                      - NamespaceTerminating
                      - PodStopping
                      - CriticalGoesLast
                      - LowerOrderFirst
                      - ReplicaStarting
                      - NewNodeUnproven
                      - NodeNotReady
                      - PodCompleting
                      - WorkloadRecovering
                      - KeptForSoak
                      - Held
                      - NodeJoining
                      - ReplacementJoining
                      - CapacityBusy
                      - TrafficStopping
                      - TargetDraining
                      - VolumeAttached
                      - FlushDelay
                      - RepairSettling
                      - EmptyRecheck
                      - InstanceLeaving
                      - ReportOnly
                      - SwitchedOff
                      - NotDue
                      - Paused
                      - Teardown
                      - OutsideWindow
                      - HeldByPause
                      - GateClosed
                      - ZonalShift
                      - RollStage
                      - BudgetFull
                      - PoolBudget
                      - Brake
                      - GroupUpdating
                      - NotInService
                      - MinimumSize
                      - ScaleInProtected
                      - TooYoung
                      - PendingPods
                      - SweepLimit
                      - NoGroup
                    how:
                      description: Absent while it is still there.
                      type: string
                      enum:
                      - Evicted
                      - DeletedPastPdb
                      - Left
                      - Lost
                      - Stayed
                    endedAt:
                      type: string
                      format: date-time
                    readyAgainAt:
                      description: >-
                        When its workload had as many Ready pods as before. Only a voluntary retirement
                        waits to see that.
                      type: string
                      format: date-time
                  required:
                  - namespace
                  - name
                  - uid
                  - seenAt
                description: What became of the latest pods, earlier attempts' included.
              notified:
                type: integer
                format: int64
                minimum: 0
                description: The number of the last entry that was considered for a notification.
              closedCauses:
                type: array
                items:
                  description: A cause that has ended, kept so that a late copy of its notice changes nothing.
                  type: object
                  properties:
                    kind:
                      description: Listed from the most pressing to the least.
                      type: string
                      enum:
                      - Spot
                      - CapacityReservation
                      - TerminateHook
                      - InstanceDown
                      - Surplus
                      - Repair
                      - Manual
                      - Health
                      - Rebalance
                      - Roll
                      - Empty
                      - LaunchHook
                      - OtherDrain
                    key:
                      type: string
                    closedAt:
                      type: string
                      format: date-time
                    retryAt:
                      description: Sweeps do not raise it again before this.
                      type: string
                      format: date-time
                  required:
                  - kind
                  - closedAt
              earlierEpisodes:
                type: array
                items:
                  description: What the hourly limits and the circuit breakers need to know of an attempt.
                  type: object
                  properties:
                    admittedFor:
                      description: Listed from the most pressing to the least.
                      type: string
                      enum:
                      - Spot
                      - CapacityReservation
                      - TerminateHook
                      - InstanceDown
                      - Surplus
                      - Repair
                      - Manual
                      - Health
                      - Rebalance
                      - Roll
                      - Empty
                      - LaunchHook
                      - OtherDrain
                    startedAt:
                      type: string
                      format: date-time
                    finishedAt:
                      type: string
                      format: date-time
                    outcome:
                      type: string
                      enum:
                      - Drained
                      - Forced
                      - Undrained
                      - Unrecovered
                      - LeftCordoned
                      - Joined
                      - NeverJoined
                      - Survived
                      - Recovered
                      - Cancelled
                      - GaveUp
                      - Reported
                    joinFailed:
                      description: The instance, or the replacement launched for it, never became a Ready node.
                      type: boolean
              observedSpec:
                type: object
                properties:
                  requestedAt:
                    type: string
                    format: date-time
                    description: Set or change this to ask for the node's retirement.
                  requestedBy:
                    type: object
                    properties:
                      user:
                        type: string
                        description: As `kubectl auth whoami` gives it.
                        minLength: 1
                        maxLength: 512
                      at:
                        type: string
                        format: date-time
                        description: The `requestedAt` that this user set. A request with another time has no name.
                    required:
                    - user
                    - at
                    description: Who set `requestedAt`. The admission policy refuses any name but the caller's.
                  reason:
                    type: string
                    description: Why, for the timeline.
                    maxLength: 1000
                  cancelledAt:
                    type: string
                    format: date-time
                    description: Set or change this to cancel the voluntary causes and undo what they did.
                description: The spec as it was last acted on.
              token:
                type: object
                properties:
                  sequence:
                    type: integer
                    format: int64
                    minimum: 0
                  id:
                    type: string
                required:
                - sequence
                - id
                description: Names the one wake-up that may carry a retirement on.
              lookedAt:
                type: string
                format: date-time
                description: When a function last took it up. A sweep revives it if that is too long ago.
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^i-[0-9a-f]{8,32}$')
          message: a Retirement is named by its instance id, such as i-0123456789abcdef0
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pastretirements.offramp.internal
  labels:
    app.kubernetes.io/name: offramp
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: offramp.internal
  scope: Cluster
  names:
    kind: PastRetirement
    plural: pastretirements
    singular: pastretirement
    categories:
    - offramp-schema-3
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .spec.status.node
    - name: Cause
      type: string
      jsonPath: .spec.status.cause
    - name: Outcome
      type: string
      jsonPath: .spec.status.outcome
    - name: Finished
      type: date
      jsonPath: .spec.status.finishedAt
    schema:
      openAPIV3Schema:
        description: >-
          A finished Retirement that history.keepFor still keeps. `offramp history` reads
          them.
        required:
        - spec
        properties:
          spec:
            type: object
            required:
            - instance
            properties:
              instance:
                type: string
                pattern: ^i-[0-9a-f]{8,32}$
              status:
                description: The Retirement's status.
                type: object
                x-kubernetes-preserve-unknown-fields: true
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rolls.offramp.internal
  labels:
    app.kubernetes.io/name: offramp
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: offramp.internal
  scope: Cluster
  names:
    kind: Roll
    plural: rolls
    singular: roll
    categories:
    - offramp
    - offramp-schema-3
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Group
      type: string
      jsonPath: .spec.group
    - name: NodePool
      type: string
      jsonPath: .spec.nodePool
      priority: 1
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Replaced
      type: integer
      jsonPath: .status.replaced
    - name: Total
      type: integer
      jsonPath: .status.total
    - name: Skipped
      type: integer
      jsonPath: .status.setAside
    - name: Target
      type: string
      jsonPath: .status.target
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        description: >-
          Replaces the outdated instances of one group or NodePool, or moves them all to
          another.
        required:
        - spec
        properties:
          spec:
            type: object
            properties:
              group:
                type: string
                description: >-
                  The Auto Scaling group or managed node group. Its instances that differ from
                  what it launches are replaced.
                minLength: 1
                maxLength: 255
              nodePool:
                type: string
                description: A Karpenter NodePool, in place of `group`. Its drifted nodes are replaced.
                minLength: 1
                maxLength: 253
              to:
                type: object
                properties:
                  group:
                    type: string
                    description: An Auto Scaling group, or an EKS managed node group.
                    minLength: 1
                    maxLength: 255
                  nodePool:
                    type: string
                    description: A Karpenter NodePool.
                    minLength: 1
                    maxLength: 253
                description: Move every node to this other group or NodePool.
              all:
                type: boolean
                description: Replace every instance, outdated or not.
                default: false
              olderThan:
                type: string
                minLength: 2
                pattern: ^([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                description: Also replace instances that are older than this.
              stages:
                type: array
                items:
                  type: object
                  properties:
                    upTo:
                      description: "How many instances are replaced by its end, earlier stages included: a count or a percentage."
                      x-kubernetes-int-or-string: true
                      minimum: 1
                      maximum: 1000000
                      pattern: ^([1-9][0-9]?|100)%$
                    soak:
                      description: How long to watch the new nodes and their workloads afterwards.
                      type: string
                      minLength: 2
                      pattern: ^([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                    approve:
                      description: A person must then approve.
                      type: boolean
                    keepOld:
                      description: "Keep the stage's old nodes, drained and cordoned, until its soak ends. Unset: only a first stage with a soak does."
                      type: boolean
                  required:
                  - upTo
                description: Steps in which to go, such as one node and then 25%. What is left goes last.
                maxItems: 20
              approved:
                type: integer
                format: int64
                minimum: 0
                description: The number of the last stage, from 1, that a person has approved.
              approvedBy:
                type: object
                additionalProperties:
                  type: string
                description: >-
                  Who approved each stage, by its number. The admission policy refuses any name
                  but the caller's.
              requestedBy:
                type: string
                description: Who created it. The admission policy refuses any name but the caller's.
                minLength: 1
                maxLength: 512
              byZone:
                type: boolean
                description: Finish one zone before the next begins.
              after:
                type: array
                items:
                  type: string
                  maxLength: 253
                description: Rolls that must succeed before this one begins.
                maxItems: 100
              promoteTo:
                type: string
                description: >-
                  An SSM parameter, such as `/amis/production`, that gets the AMI's id when the
                  roll has succeeded.
                maxLength: 1011
                pattern: ^(/[A-Za-z0-9_.-]+)+$
              resumes:
                type: integer
                format: int64
                minimum: 0
                description: Raise it by one to have a halted roll go on.
              forDrift:
                type: boolean
                description: "Offramp made it, for `drift.mode: Act`, and deletes it when it is no longer needed."
              paused:
                type: boolean
                description: Start no further instance. Those under way finish.
                default: false
              aborted:
                type: boolean
                description: End the roll, and undo what it did to the instances that are still there.
                default: false
              ttlAfterFinished:
                type: string
                minLength: 2
                pattern: ^([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                description: "Delete the Roll this long after it has finished. Unset: it stays, so that a GitOps sync never runs it again."
            x-kubernetes-validations:
            - rule: has(self.group) != has(self.nodePool)
              message: a Roll names either a group or a nodePool
            - rule: "has(self.group) ? has(oldSelf.group) && self.group == oldSelf.group : !has(oldSelf.group)"
              message: a Roll's group cannot change; create another Roll
            - rule: "has(self.nodePool) ? has(oldSelf.nodePool) && self.nodePool == oldSelf.nodePool : !has(oldSelf.nodePool)"
              message: a Roll's nodePool cannot change; create another Roll
            - rule: "has(self.to) ? has(oldSelf.to) && self.to == oldSelf.to : !has(oldSelf.to)"
              message: a Roll's destination cannot change; create another Roll
            - rule: "!has(self.to) || has(self.to.group) != has(self.to.nodePool)"
              message: to names either a group or a nodePool
            - rule: "!has(self.to) || !has(self.byZone) || !self.byZone"
              message: >-
                a move takes its zones in turn, since Auto Scaling would rebalance the old
                group; leave byZone out
            - rule: self.aborted || !oldSelf.aborted
              message: an aborted Roll stays so; create another Roll
          status:
            type: object
            properties:
              phase:
                type: string
                enum:
                - Pending
                - Running
                - Paused
                - Stopping
                - Succeeded
                - Incomplete
                - Halted
                - Aborted
                - Refused
                - Soaking
                - AwaitingApproval
              message:
                type: string
                description: What it waits for, or its result.
              conditions:
                type: array
                items:
                  description: A standard Kubernetes condition.
                  type: object
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                description: "`Finished` and `Succeeded`, and for GitOps tools `Ready`, `Reconciling` and `Stalled`."
              observedGeneration:
                type: integer
                format: int64
              autoScalingGroup:
                type: string
                description: The Auto Scaling group behind `spec.group`, if that names a managed node group.
              toAutoScalingGroup:
                type: string
                description: The same for `spec.to.group`.
              launchedBefore:
                type: object
                properties:
                  templateId:
                    type: string
                  templateName:
                    type: string
                  version:
                    type: integer
                    format: int64
                    minimum: 0
                  image:
                    type: string
                required:
                - templateId
                - templateName
                - version
                description: What most of the instances to replace were launched from.
              origin:
                type: string
                description: The same as a sentence, in a roll of schema revision 2.
              goesBack:
                type: boolean
                description: >-
                  It takes the group back to what an earlier roll replaced, so gates with
                  `haltsRolls` do not apply to it.
              hasMovedPods:
                type: boolean
                description: The roll has moved one node's pods, so it watches the new nodes.
              canary:
                type: string
                enum:
                - Wanted
                - UnderWay
                - Ready
                description: >-
                  Whether a new node of the present target carries pods. Until one does, a roll
                  takes one instance at a time.
              stagesDone:
                type: integer
                format: int64
                minimum: 0
                description: How many stages are over, with their soaks and approvals.
              soak:
                type: object
                properties:
                  since:
                    type: string
                    format: date-time
                    description: When it began, put off by the time for which a gate was closed.
                  until:
                    type: string
                    format: date-time
                  stoppedAt:
                    type: string
                    format: date-time
                    description: Since when a gate has been closed.
                  nodes:
                    type: array
                    items:
                      description: >-
                        An EC2 instance id. It is checked on the way in, since it becomes an object's
                        name and an API filter.
                      type: string
                    description: >-
                      The new nodes that were Ready when it began. It begins again if none of them is
                      left.
                  checked:
                    type: integer
                    format: int64
                    minimum: 0
                    description: How many of those have been found sound since `until`.
                required:
                - since
                - until
                description: Set once the present stage's instances are replaced.
              moved:
                type: array
                items:
                  description: >-
                    A controller that keeps pods running, such as a Deployment, a StatefulSet or an
                    operator's resource.
                  type: object
                  properties:
                    namespace:
                      type: string
                    kind:
                      type: string
                    name:
                      type: string
                    apiVersion:
                      type: string
                  required:
                  - namespace
                  - kind
                  - name
                  - apiVersion
                description: The workloads that must stay Ready on the new nodes.
              movedRevisions:
                type: array
                items:
                  type: string
                description: >-
                  The template revisions in which those have been Ready. Any other is a release
                  that may be bad itself.
              newInstances:
                type: array
                items:
                  description: >-
                    An EC2 instance id. It is checked on the way in, since it becomes an object's
                    name and an API filter.
                  type: string
                description: The instances that the group had launched since the start, when the roll halted.
              resumes:
                type: integer
                format: int64
                minimum: 0
                description: The value of `spec.resumes` that has been seen.
              resumedAt:
                type: string
                format: date-time
              target:
                type: string
                description: What the group launched from when the roll began.
              changedTarget:
                type: string
                description: Set if the group's launch settings changed after that.
              halted:
                type: string
                description: What failed, once it has halted.
              failedImage:
                type: object
                properties:
                  at:
                    type: string
                    format: date-time
                  why:
                    type: string
                    description: Which workload did not recover, and why.
                  replacement:
                    type: string
                    description: The instance that was launched for the pods.
                  launch:
                    type: string
                    description: What the group launched then. A sweep fills it in.
                  pool:
                    type: object
                    properties:
                      group:
                        type: string
                        description: An Auto Scaling group, or an EKS managed node group.
                        minLength: 1
                        maxLength: 255
                      nodePool:
                        type: string
                        description: A Karpenter NodePool.
                        minLength: 1
                        maxLength: 253
                    description: The group or NodePool that launched it, if not the old instance's own.
                required:
                - at
                - why
                description: >-
                  Set if its new nodes have failed, for as long as the group launches the same
                  and nobody has resumed.
              promotion:
                type: object
                properties:
                  parameter:
                    type: string
                  image:
                    type: string
                  writtenAt:
                    type: string
                    format: date-time
                    description: Absent until the parameter is written.
                  refusal:
                    type: string
                    description: Why the last write was refused.
                required:
                - parameter
                - image
                description: Set once it has succeeded, if it has an AMI for `spec.promoteTo`.
              update:
                type: object
                properties:
                  request:
                    type: object
                    properties:
                      nodeGroup:
                        type: string
                      to:
                        type: object
                        properties:
                          version:
                            type: string
                            description: The Kubernetes version.
                          releaseVersion:
                            type: string
                            description: The AMI's release.
                          launchTemplateId:
                            type: string
                          launchTemplateVersion:
                            type: integer
                            format: int64
                            minimum: 0
                        description: >-
                          The versions to which an update is pinned. A custom AMI takes only the
                          template's.
                      clientToken:
                        type: string
                        description: Makes a repeat of the call start no second update.
                    required:
                    - nodeGroup
                    - to
                    - clientToken
                    description: Stored before it is sent.
                  sentAt:
                    type: string
                    format: date-time
                    description: When it was last sent.
                  id:
                    type: string
                    description: The update's id, once EKS has answered.
                  succeededAt:
                    type: string
                    format: date-time
                    description: When it was first seen to have succeeded.
                required:
                - request
                - sentAt
                description: Set if EKS replaces the nodes, by its own update of a managed node group.
              total:
                type: integer
                format: int64
                minimum: 0
              replaced:
                type: integer
                format: int64
                minimum: 0
              setAside:
                type: integer
                format: int64
                minimum: 0
              instances:
                type: array
                items:
                  type: object
                  properties:
                    id:
                      description: >-
                        An EC2 instance id. It is checked on the way in, since it becomes an object's
                        name and an API filter.
                      type: string
                    reason:
                      description: Why it is outdated.
                      type: string
                    state:
                      type: string
                      enum:
                      - Waiting
                      - Retiring
                      - Replaced
                      - SetAside
                    blocker:
                      description: Why it was set aside.
                      type: string
                    harm:
                      description: What happened to its pods or volumes, if it left without a clean drain.
                      type: string
                    zone:
                      description: Set if the roll goes by zone.
                      type: string
                    suspect:
                      description: A halted roll has launched it, so it goes first.
                      type: boolean
                    keptIn:
                      description: The stage through whose soak its drained node stays.
                      type: integer
                      format: int64
                      minimum: 0
                  required:
                  - id
                  - reason
                  - state
                description: Chosen once, when the roll begins.
              startedAt:
                type: string
                format: date-time
              finishedAt:
                type: string
                format: date-time
            default:
              observedGeneration: -1
        type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pauses.offramp.internal
  labels:
    app.kubernetes.io/name: offramp
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: offramp.internal
  scope: Cluster
  names:
    kind: Pause
    plural: pauses
    singular: pause
    categories:
    - offramp
    - offramp-schema-3
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: By
      type: string
      jsonPath: .spec.by
    - name: From
      type: string
      jsonPath: .spec.from
    - name: Until
      type: string
      jsonPath: .spec.until
    - name: Groups
      type: string
      jsonPath: .spec.groups
    - name: Reason
      type: string
      jsonPath: .spec.reason
    schema:
      openAPIV3Schema:
        description: Keeps voluntary retirements from starting. Those under way finish.
        properties:
          spec:
            type: object
            properties:
              reason:
                type: string
                description: Why nothing may start.
                maxLength: 300
              by:
                type: string
                description: Whom to ask about it. `offramp pause NAME` enters the caller's Kubernetes user.
                maxLength: 300
              from:
                type: string
                format: date-time
                description: "When it begins. Unset: at once."
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])$
              until:
                type: string
                format: date-time
                description: "When it ends. Unset: when the Pause is deleted."
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])$
              groups:
                type: array
                items:
                  type: string
                description: "Auto Scaling groups, managed node groups or Karpenter NodePools, by name. Empty: all."
              causes:
                type: array
                items:
                  description: Listed from the most pressing to the least.
                  type: string
                  enum:
                  - Repair
                  - Manual
                  - Health
                  - Rebalance
                  - Roll
                  - Empty
                description: "The voluntary causes that wait. Empty: all."
            x-kubernetes-validations:
            - rule: "!has(self.from) || !has(self.until) || self.from < self.until"
              message: a Pause ends after it begins
              fieldPath: .until
        type: object
