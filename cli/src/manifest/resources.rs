//! The CustomResourceDefinitions.

use offramp_core::{
    API_GROUP, API_VERSION, CauseKind, SCHEMA_CATEGORY, SCHEMA_REVISION,
    policy::{Gate, POLICY_NAME, Policy, Window, WorkloadRule, pause::PauseSpec},
    record::{RetirementSpec, RetirementStatus},
    roll::{RollSpec, RollStatus},
};
use schemars::JsonSchema;
use serde_json::{Value, json};

use super::{object::object, schema};

/// The pattern of a time. Kubernetes' `date-time` lets through times that cannot be read or computed with.
pub const TIME: &str =
    r"^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-](0[0-9]|1[0-4]):[0-5][0-9])$";

pub const OVERRIDE_NEEDS_GROUPS: &str = "an override needs groups or tags";

pub fn definitions() -> [Value; 5] {
    [retirement(), past_retirement(), roll(), pause(), policy()]
}

fn retirement() -> Value {
    let root = json!({
        "description": "One EC2 instance's way out of the cluster. It is named by the instance's id.",
        "properties": {
            "spec": spec_of::<RetirementSpec>(),
            "status": schema::without_defaults(schema::of::<RetirementStatus>()),
        },
        "x-kubernetes-validations": [{
            "rule": "self.metadata.name.matches('^i-[0-9a-f]{8,32}$')",
            "message": "a Retirement is named by its instance id, such as i-0123456789abcdef0",
        }],
    });
    let columns = [
        column("Node", "string", ".status.node"),
        column("Cause", "string", ".status.cause"),
        column("Phase", "string", ".status.phase"),
        column("Remaining", "integer", ".status.drain.remaining"),
        column("Blocker", "string", ".status.blockers[0].reason"),
        wide(column("Group", "string", ".status.group")),
        // As a date, kubectl would show a time to come as invalid.
        wide(column("Deadline", "string", ".status.deadline")),
        wide(column("Outcome", "string", ".status.outcome")),
        age(),
        column("Message", "string", ".status.message"),
    ];
    definition("Retirement", "retirements", root, &columns)
}

fn past_retirement() -> Value {
    let root = json!({
        "description": "A finished Retirement that history.keepFor still keeps. `offramp history` reads them.",
        "required": ["spec"],
        "properties": {"spec": {"type": "object", "required": ["instance"], "properties": {
            "instance": {"type": "string", "pattern": "^i-[0-9a-f]{8,32}$"},
            "status": {"description": "The Retirement's status.", "type": "object", "x-kubernetes-preserve-unknown-fields": true},
        }}},
    });
    let columns = [
        column("Node", "string", ".spec.status.node"),
        column("Cause", "string", ".spec.status.cause"),
        column("Outcome", "string", ".spec.status.outcome"),
        column("Finished", "date", ".spec.status.finishedAt"),
    ];
    let mut definition = definition("PastRetirement", "pastretirements", root, &columns);
    // Thousands of them would bury the rest in `kubectl get offramp`.
    definition["spec"]["names"]["categories"] = json!([format!("{SCHEMA_CATEGORY}{SCHEMA_REVISION}")]);
    definition
}

fn roll() -> Value {
    let mut spec = spec_of::<RollSpec>();
    let unchanged = |field| {
        format!(
            "has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
        )
    };
    spec["x-kubernetes-validations"] = json!([
        {"rule": "has(self.group) != has(self.nodePool)", "message": "a Roll names either a group or a nodePool"},
        {"rule": unchanged("group"), "message": "a Roll's group cannot change; create another Roll"},
        {"rule": unchanged("nodePool"), "message": "a Roll's nodePool cannot change; create another Roll"},
        {"rule": unchanged("to"), "message": "a Roll's destination cannot change; create another Roll"},
        {"rule": "!has(self.to) || has(self.to.group) != has(self.to.nodePool)", "message": "to names either a group or a nodePool"},
        {"rule": "!has(self.to) || !has(self.byZone) || !self.byZone", "message": "a move takes its zones in turn, since Auto Scaling would rebalance the old group; leave byZone out"},
        {"rule": "self.aborted || !oldSelf.aborted", "message": "an aborted Roll stays so; create another Roll"},
    ]);
    spec["properties"]["after"]["items"]["maxLength"] = json!(253);
    let mut status = schema::without_defaults(schema::of::<RollStatus>());
    // To kstatus, and so to Flux and Helm, an object with no status is done.
    status["default"] = json!({"observedGeneration": -1});
    let root = json!({
        "description": "Replaces the outdated instances of one group or NodePool, or moves them all to another.",
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
    });
    let columns = [
        column("Group", "string", ".spec.group"),
        wide(column("NodePool", "string", ".spec.nodePool")),
        column("Phase", "string", ".status.phase"),
        column("Replaced", "integer", ".status.replaced"),
        column("Total", "integer", ".status.total"),
        column("Skipped", "integer", ".status.setAside"),
        wide(column("Target", "string", ".status.target")),
        age(),
        column("Message", "string", ".status.message"),
    ];
    definition("Roll", "rolls", root, &columns)
}

fn pause() -> Value {
    let mut spec = spec_of::<PauseSpec>();
    keep_causes_that_can_wait(&mut spec);
    spec["x-kubernetes-validations"] = json!([{
        "rule": "!has(self.from) || !has(self.until) || self.from < self.until",
        "message": "a Pause ends after it begins",
        "fieldPath": ".until",
    }]);
    let root = json!({
        "description": "Keeps voluntary retirements from starting. Those under way finish.",
        "properties": {"spec": spec},
    });
    let columns = [
        column("By", "string", ".spec.by"),
        column("From", "string", ".spec.from"),
        column("Until", "string", ".spec.until"),
        column("Groups", "string", ".spec.groups"),
        column("Reason", "string", ".spec.reason"),
    ];
    definition("Pause", "pauses", root, &columns)
}

fn policy() -> Value {
    let root = json!({
        "description": "How Offramp retires the nodes of this cluster. Without one, the defaults apply.",
        "properties": {"spec": policy_spec()},
        "x-kubernetes-validations": [{
            "rule": format!("self.metadata.name == '{POLICY_NAME}'"),
            "message": format!("the policy must be named {POLICY_NAME}; use spec.overrides for single groups"),
        }],
    });
    let columns = [
        column("Paused", "boolean", ".spec.paused"),
        column("Budget", "string", ".spec.budget.nodes"),
        column("Repair", "string", ".spec.repair.mode"),
        column("Empty", "string", ".spec.empty.mode"),
        column("Teardown", "string", ".spec.teardownUntil"),
        age(),
    ];
    definition("RetirementPolicy", "retirementpolicies", root, &columns)
}

pub fn policy_spec() -> Value {
    let mut spec = spec_of::<Policy>();
    keep_causes_that_can_wait(&mut spec);
    check_rules(&mut spec["properties"]);
    check_rules(&mut spec["properties"]["overrides"]["items"]["properties"]);
    // A default here would put back every field that the policy itself had changed.
    let each_override = &mut spec["properties"]["overrides"]["items"];
    *each_override = schema::without_defaults(each_override.take());
    // Some tools drop a misspelt field in silence, which would widen the override to every group.
    each_override["x-kubernetes-validations"] =
        json!([{"rule": "has(self.groups) || has(self.tags)", "message": OVERRIDE_NEEDS_GROUPS}]);
    spec
}

fn keep_causes_that_can_wait(spec: &mut Value) {
    schema::each(spec, &|fields| {
        let causes = fields.get_mut("properties").and_then(|all| all.pointer_mut("/causes/items/enum"));
        if let Some(Value::Array(kinds)) = causes {
            *kinds = CauseKind::holdable().map(|kind| json!(kind)).collect();
        }
    });
}

fn check_rules(rules: &mut Value) {
    check_workload_rules(&mut rules["workloads"]);
    // The API server fails on a zone that it does not know, and reports this message with that.
    rules["windows"]["items"]["properties"]["timeZone"]["x-kubernetes-validations"] = json!([{
        "rule": "self != 'Local' && timestamp('2026-01-01T00:00:00Z').getHours(self) >= 0",
        "message": Window::TIME_ZONE_IS_IANA,
    }]);
    let gates = &mut rules["gates"];
    schema::add(gates, json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}));
    gates["items"]["x-kubernetes-validations"] = json!([{"rule": "has(self.cloudWatchAlarm) != has(self.prometheus)", "message": Gate::NEEDS_ONE_SOURCE}]);
    gates["items"]["properties"]["prometheus"]["x-kubernetes-validations"] =
        json!([{"rule": "has(self.url) != has(self.service)", "message": Gate::NEEDS_ONE_SERVER}]);
}

fn check_workload_rules(list: &mut Value) {
    schema::add(list, json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}));
    let has_action = |action| format!("has(self.action) && self.action == '{action}'");
    let is_filled = |field| format!("(has(self.{field}) && size(self.{field}) > 0)");
    let narrows = ["selector.matchLabels", "selector.matchExpressions"].map(is_filled).join(" || ");
    list["items"]["x-kubernetes-validations"] = json!([
        {
            "rule": format!("!({}) || {} || (has(self.selector) && ({narrows}))", has_action("Skip"), is_filled("namespaces")),
            "message": WorkloadRule::SKIP_NEEDS_PODS,
            "fieldPath": ".action",
        },
        {
            "rule": format!("!has(self.maxWait) || ({})", has_action("WaitForCompletion")),
            "message": WorkloadRule::MAX_WAIT_NEEDS_WAITING,
            "fieldPath": ".maxWait",
        },
    ]);
    list["items"]["properties"]["selector"]["properties"]["matchExpressions"]["items"]["x-kubernetes-validations"] = json!([{
        "rule": format!("(self.operator == 'In' || self.operator == 'NotIn') == {}", is_filled("values")),
        "message": WorkloadRule::VALUES_FIT_OPERATOR,
        "fieldPath": ".values",
    }]);
}

fn spec_of<T: JsonSchema>() -> Value {
    let mut spec = schema::of::<T>();
    schema::each(&mut spec, &|fields| {
        if fields.get("format").is_some_and(|format| format == "date-time") {
            fields.insert("pattern".into(), json!(TIME));
        }
    });
    spec
}

fn definition(kind: &str, plural: &str, mut root: Value, columns: &[Value]) -> Value {
    root["type"] = json!("object");
    let mut version = json!({"name": API_VERSION, "served": true, "storage": true});
    if root["properties"].get("status").is_some() {
        version["subresources"] = json!({"status": {}});
    }
    schema::add(
        &mut version,
        json!({"additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": root}}),
    );
    let spec = json!({"spec": {
        "group": API_GROUP,
        "scope": "Cluster",
        "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase(), "categories": ["offramp", format!("{SCHEMA_CATEGORY}{SCHEMA_REVISION}")]},
        "versions": [version],
    }});
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.{API_GROUP}"), spec)
}

fn column(name: &str, kind: &str, path: &str) -> Value {
    json!({"name": name, "type": kind, "jsonPath": path})
}

fn wide(mut column: Value) -> Value {
    column["priority"] = json!(1);
    column
}

fn age() -> Value {
    column("Age", "date", ".metadata.creationTimestamp")
}
