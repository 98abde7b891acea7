//! AWS Health events. Each page, and each entity on it, is handled independently.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Malformed, Parsed,
    fields::{EventFields, quoted},
};
use crate::{
    InstanceId,
    aws::notice::{Notice, NoticeKind},
};

pub fn event(envelope: EventFields, detail: EventFields, at: Timestamp) -> Result<Parsed, Malformed> {
    let irrelevant = |reason: String| Ok(Parsed::Irrelevant(format!("the Health event {reason}")));
    let service = detail.required("service")?;
    if service != "EC2" {
        return irrelevant(format!("is about {}, not EC2", quoted(service)));
    }
    if detail.is_true("backupEvent") {
        return irrelevant("is a backup copy from another region".to_owned());
    }
    let code = detail.required("eventTypeCode")?;
    let category = detail.required("eventTypeCategory")?;
    let starts_at = match category {
        "scheduledChange" => detail.time("startTime"),
        // An issue's start is when the fault began. It has no window.
        "issue" if is_fault_of_one_machine(code) && detail.text("eventScopeCode") != Some("PUBLIC") => None,
        _ => {
            return irrelevant(format!(
                "{}, of category {}, is neither a scheduled change nor a faulty instance",
                quoted(code),
                quoted(category)
            ));
        }
    };
    let instances = instances(envelope, detail);
    if instances.is_empty() {
        return irrelevant(format!("{} names no instance", quoted(code)));
    }
    let event = detail.name("eventArn")?.unwrap_or(code);
    let closed = detail.text("statusCode").is_some_and(|status| status.eq_ignore_ascii_case("closed"));
    let notices = instances.into_iter().map(|(instance, resolved)| {
        let (event, code) = (event.to_owned(), code.to_owned());
        Notice {
            instance,
            at,
            kind: NoticeKind::Health { event, code, starts_at, closed: closed || resolved },
        }
    });
    Ok(Parsed::Notices(notices.collect()))
}

/// Whether the code reports a fault of a single instance. Outages of a zone (`…_ISSUE`) list instances too, but
/// replacing nodes during one does harm.
fn is_fault_of_one_machine(code: &str) -> bool {
    let needs_no_replacement = ["_ISSUE", "_SUCCESS", "_NO_ACTION"].iter().any(|end| code.ends_with(end));
    (code.contains("_INSTANCE_") || code.contains("_DEGRADED")) && !needs_no_replacement
}

/// Returns each affected instance, and whether it is resolved. Entities that are not instances are skipped.
fn instances(envelope: EventFields, detail: EventFields) -> BTreeMap<InstanceId, bool> {
    let mut found = BTreeMap::new();
    for entity in detail.list("affectedEntities").iter().filter_map(|e| EventFields::of(e, "an entity").ok())
    {
        if let Some(instance) = entity.text("entityValue").and_then(id_or_arn) {
            let resolved = matches!(entity.text("status"), Some("RESOLVED" | "UNIMPAIRED"));
            *found.entry(instance).or_insert(true) &= resolved;
        }
    }
    // Resources carry no status, so beside entities they could reopen what another page resolved.
    if found.is_empty() {
        let resources = envelope.list("resources").iter().filter_map(Value::as_str);
        found.extend(resources.filter_map(id_or_arn).map(|instance| (instance, false)));
    }
    found
}

fn id_or_arn(text: &str) -> Option<InstanceId> {
    text.rsplit_once(":instance/").map_or(text, |(_, id)| id).trim().parse().ok()
}
