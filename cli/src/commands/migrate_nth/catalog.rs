//! NTH's settings, and what becomes of each.

pub struct Known {
    /// The environment variable. Its flag is the same in lower case, with dashes.
    pub variable: &'static str,
    /// Its names in the chart's values and in kOps.
    pub helm: &'static [&'static str],
    pub is_switch: bool,
    pub fate: SettingFate,
}

#[derive(Clone, Copy)]
pub enum SettingFate {
    /// `translate` has a rule for it.
    Ruled,
    /// Whatever its value, nothing is lost.
    Needless(&'static str),
    Lost(&'static str),
    /// A switch that Offramp has fixed in one position.
    Fixed(bool, &'static str),
    /// The old name of another setting.
    Renamed(&'static str),
}

const fn text(variable: &'static str, helm: &'static [&'static str], fate: SettingFate) -> Known {
    Known { variable, helm, is_switch: false, fate }
}

const fn switch(variable: &'static str, helm: &'static [&'static str], fate: SettingFate) -> Known {
    Known { variable, helm, is_switch: true, fate }
}

use SettingFate::{Fixed, Lost, Needless, Renamed, Ruled};

pub const NO_POD: &str = "Offramp runs in Lambda and has no pod.";
const POD: SettingFate = Needless(NO_POD);
const QUEUE: SettingFate =
    Needless("The stack has its own queues and its own role, in the region that you deploy it to.");
const PACE: SettingFate =
    Needless("Offramp sets its own pace, and slows down when the API server asks it to.");
const LOGS: SettingFate = Needless("Logs are always JSON, in CloudWatch Logs.");
const METADATA: SettingFate = Needless("Offramp does not use the instance metadata service.");
const METRICS: &str =
    "Metrics go to CloudWatch, and to Prometheus under other names through `offramp exporter`.";

#[rustfmt::skip]
pub const KNOWN: &[Known] = &[
    switch("ENABLE_SQS_TERMINATION_DRAINING", &["enableSqsTerminationDraining", "enableSQSTerminationDraining"], QUEUE),
    text("QUEUE_URL", &["queueURL"], QUEUE),
    text("AWS_REGION", &["awsRegion"], QUEUE),
    text("AWS_ACCESS_KEY_ID", &["awsAccessKeyID"], QUEUE),
    text("AWS_SECRET_ACCESS_KEY", &["awsSecretAccessKey"], QUEUE),
    text("SQS_MSG_VISIBILITY_TIMEOUT_SEC", &["sqsMsgVisibilityTimeoutSec"], QUEUE),
    text("AWS_ENDPOINT", &["awsEndpoint"], Lost("The stack uses AWS's standard endpoints, VPC endpoints included.")),
    switch("CHECK_TAG_BEFORE_DRAINING", &["checkTagBeforeDraining"], Ruled),
    switch("CHECK_ASG_TAG_BEFORE_DRAINING", &["checkASGTagBeforeDraining"], Renamed("CHECK_TAG_BEFORE_DRAINING")),
    text("MANAGED_TAG", &["managedTag"], Ruled),
    text("MANAGED_ASG_TAG", &["managedAsgTag", "managedASGTag"], Renamed("MANAGED_TAG")),
    switch("USE_PROVIDER_ID", &["useProviderId"], Needless("Nodes are always matched by provider id.")),
    switch("DELETE_SQS_MSG_IF_NODE_NOT_FOUND", &["deleteSqsMsgIfNodeNotFound", "deleteSQSMsgIfNodeNotFound"],
        Needless("A hook on an instance with no node is answered once that is certain.")),
    text("WORKERS", &["workers"], PACE),
    text("KUBE_API_QPS", &[], PACE),
    text("KUBE_API_BURST", &[], PACE),
    switch("USE_APISERVER_CACHE", &[], PACE),
    text("COMPLETE_LIFECYCLE_ACTION_DELAY_SECONDS", &["completeLifecycleActionDelaySeconds"], Ruled),
    text("HEARTBEAT_INTERVAL", &["heartbeatInterval"], Ruled),
    text("HEARTBEAT_UNTIL", &["heartbeatUntil"], Ruled),
    text("NODE_TERMINATION_GRACE_PERIOD", &["nodeTerminationGracePeriod"], Ruled),
    text("POD_TERMINATION_GRACE_PERIOD", &["podTerminationGracePeriod"], Ruled),
    text("GRACE_PERIOD", &["gracePeriod"], Renamed("POD_TERMINATION_GRACE_PERIOD")),
    switch("IGNORE_DAEMON_SETS", &["ignoreDaemonSets"], Fixed(true, "DaemonSet pods always stay, and never fail a drain.")),
    switch("DELETE_LOCAL_DATA", &["deleteLocalData"],
        Fixed(true, "Pods with emptyDir data are always evicted. `offramp check` lists them.")),
    switch("CORDON_ONLY", &["cordonOnly"], Fixed(false, "Offramp always drains the node; it never only cordons.")),
    switch("TAINT_NODE", &["taintNode"], Ruled),
    text("TAINT_EFFECT", &[], Ruled),
    switch("ENABLE_OUT_OF_SERVICE_TAINT", &["enableOutOfServiceTaint"],
        Fixed(true, "The out-of-service taint is set when pods remain and EC2 confirms that the instance is down.")),
    switch("EXCLUDE_FROM_LOAD_BALANCERS", &["excludeFromLoadBalancers"],
        Fixed(true, "A node is always excluded from load balancers before it is drained.")),
    switch("DRY_RUN", &["dryRun"], Ruled),
    switch("EMIT_KUBERNETES_EVENTS", &["emitKubernetesEvents"], Ruled),
    text("KUBERNETES_EVENTS_EXTRA_ANNOTATIONS", &["kubernetesEventsExtraAnnotations"], Lost("Events carry no extra annotations.")),
    text("WEBHOOK_URL", &["webhookURL", "webhookURLSecretName"], Ruled),
    text("WEBHOOK_HEADERS", &["webhookHeaders"], Ruled),
    text("WEBHOOK_TEMPLATE", &["webhookTemplate"], Ruled),
    text("WEBHOOK_TEMPLATE_FILE", &["webhookTemplateConfigMapName"], Ruled),
    text("WEBHOOK_PROXY", &["webhookProxy"], Lost("The webhook is called directly. For another route, notify through NotifyTopicArn.")),
    text("LOG_LEVEL", &["logLevel"], Ruled),
    switch("JSON_LOGGING", &["jsonLogging"], LOGS),
    text("LOG_FORMAT_VERSION", &["logFormatVersion"], LOGS),
    switch("ENABLE_PROMETHEUS_SERVER", &["enablePrometheusServer", "prometheusEnable"], Fixed(false, METRICS)),
    text("PROMETHEUS_SERVER_PORT", &["prometheusServerPort"], Needless(METRICS)),
    switch("ENABLE_PROBES_SERVER", &["enableProbesServer"], POD),
    text("PROBES_SERVER_PORT", &["probesServerPort"], POD),
    text("PROBES_SERVER_ENDPOINT", &["probesServerEndpoint"], POD),
    text("NODE_NAME", &[], POD),
    text("POD_NAME", &[], POD),
    text("NAMESPACE", &[], POD),
    text("POD_NAMESPACE", &[], Renamed("NAMESPACE")),
    text("KUBERNETES_SERVICE_HOST", &[], POD),
    text("KUBERNETES_SERVICE_PORT", &[], POD),
    switch("ENABLE_SPOT_INTERRUPTION_DRAINING", &["enableSpotInterruptionDraining"], Ruled),
    switch("ENABLE_SCHEDULED_EVENT_DRAINING", &["enableScheduledEventDraining"], Ruled),
    switch("ENABLE_ASG_LIFECYCLE_DRAINING", &["enableASGLifecycleDraining"], Needless("Offramp answers the hooks that Hooks names.")),
    switch("ENABLE_REBALANCE_MONITORING", &["enableRebalanceMonitoring"], Ruled),
    switch("ENABLE_REBALANCE_DRAINING", &["enableRebalanceDraining"], Ruled),
    text("INSTANCE_METADATA_URL", &["instanceMetadataURL"], METADATA),
    text("METADATA_TRIES", &["metadataTries"], METADATA),
    text("UPTIME_FROM_FILE", &["procUptimeFile"], METADATA),
];

/// Helm values that only shape NTH's own Kubernetes objects, with or without one of [`VARIANTS`] in front.
const ABOUT_THE_POD: &str = "affinity customLabels dnsConfig dnsPolicy fullnameOverride global hostNetwork image \
    imagePullSecrets nameOverride nodeSelector nodeSelectorTermsArch nodeSelectorTermsOs podAnnotations \
    podDisruptionBudget podLabels podMonitor podSecurityContext priorityClassName probes rbac replicas resources \
    securityContext serviceAccount serviceMonitor strategy targetNodeOs terminationGracePeriodSeconds tolerations \
    topologySpreadConstraints updateStrategy useHostNetwork webhookTemplateConfigMapKey \
    cpuRequest enabled memoryLimit memoryRequest version";
const VARIANTS: [&str; 4] = ["", "daemonset", "linux", "windows"];

pub fn is_about_the_pod(helm_value: &str) -> bool {
    let mut names = VARIANTS.iter().filter_map(|variant| helm_value.strip_prefix(variant));
    names.any(|name| ABOUT_THE_POD.split(' ').any(|known| known.eq_ignore_ascii_case(name)))
}

pub fn by_variable(variable: &str) -> Option<&'static Known> {
    KNOWN.iter().find(|known| known.variable == variable)
}
