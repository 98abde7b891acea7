//! The policy's rules for particular pods.

use offramp_core::record::{Outcome, blocker::Reason};
use offramp_sandbox::{
    kubernetes::HOLD,
    sync::until,
    workloads::{App, is_stopping, name_of},
};
use serde_json::json;

use crate::{
    cases::{fire_hook, hook_continues, hook_waits, leave, one_node_each, run_beside, running_on, stay},
    harness::{SWEEP_PAUSE, annotate, assert_names, request_retirement, scenario},
};

#[test]
fn rules_select_the_pods_that_are_skipped_or_go_last() {
    scenario(async |s| {
        let app = |operator, name| json!({"matchExpressions": [{"key": "app", "operator": operator, "values": [name]}]});
        let has = |operator, key| json!({"matchExpressions": [{"key": key, "operator": operator}]});
        let rules = json!([
            {"name": "elsewhere", "namespaces": ["ml"], "action": "Skip"},
            {"name": "tiered", "selector": has("Exists", "tier"), "action": "Skip"},
            {"name": "nameless", "selector": has("DoesNotExist", "app"), "action": "Skip"},
            {"name": "caches", "namespaces": ["default"], "selector": app("In", "cache"), "action": "Skip"},
            {"name": "the-rest", "selector": app("NotIn", "web"), "order": 10},
        ]);
        let [id] = &one_node_each(s, [("workers", json!({"workloads": rules}))]).await?;
        let mut tiered = App::new("queue");
        tiered.template["metadata"]["labels"]["tier"] = json!("backend");
        // A rule wins over the annotation.
        for app in [
            App::new("cache"),
            App::new("agent").annotated("cluster-autoscaler.kubernetes.io/daemonset-pod", "true"),
            tiered,
            App::new("db").annotated("offramp/action", "Skip"),
            App::new("web").annotated(HOLD, "").with_grace(600),
        ] {
            run_beside(s, id, app).await?;
        }
        let web = name_of(&s.pods_of("web").await?[0]).to_owned();

        fire_hook(s, id)?;
        s.stopping_pod(&web).await?;
        hook_waits(s, id, Reason::LowerOrderFirst).await?;
        assert_eq!(running_on(s, id).await?, ["agent", "cache", "db", "queue"]);
        s.release(&web).await?;
        hook_continues(s, id).await?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        let evicted: Vec<_> =
            s.evictions()?.iter().filter_map(|it| Some(it.evicts()?.split('-').next()?.to_owned())).collect();
        assert_eq!(evicted, ["web", "db"]);
        Ok(())
    });
}

#[test]
fn a_rule_limits_the_wait_for_completion_or_spares_its_pods_last_call() {
    scenario(async |s| {
        let wait = |limit| json!({"workloads": [{"name": "jobs", "namespaces": ["default"], "action": "WaitForCompletion", "maxWait": limit}]});
        let spare =
            json!({"name": "vaults", "selector": {"matchLabels": {"app": "vault"}}, "lastCall": false});
        let [patient, hasty, hooked] = &one_node_each(
            s,
            [
                ("patient", wait("6h")),
                ("hasty", wait("2s")),
                ("hooked", json!({"drain": {"hookDeadline": "30s"}, "workloads": [spare]})),
            ],
        )
        .await?;
        for name in ["ledger", "vault"] {
            let app = run_beside(s, hooked, App::new(name).with_grace(60)).await?;
            s.add_pdb(app.pdb(json!({"maxUnavailable": 0})), 1).await?;
        }
        fire_hook(s, hooked)?;
        for (id, name) in [(patient, "training"), (hasty, "report")] {
            run_beside(s, id, App::new(name)).await?;
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);

        until("last call", async || {
            let pods = s.pods_on(hooked).await?;
            Ok(pods.iter().all(|pod| is_stopping(pod) || name_of(pod).starts_with("vault")).then_some(()))
        })
        .await?;
        let (_, answered_at) = s.hook_answer(hooked).await?;
        let mut deletions = s.audit.requests()?;
        deletions.retain(|it| it.verb == "delete" && it.uri.contains("/pods/") && it.at < answered_at);
        assert_eq!(deletions.len(), 1, "{deletions:?}");
        assert_names(&deletions[0].uri, &["/ledger-"]);
        leave(s, &[hasty]).await?;
        stay(s, &[patient], Reason::PodCompleting).await
    });
}

#[test]
fn an_annotation_or_a_rule_chooses_how_a_pod_moves() {
    scenario(async |s| {
        s.install("--start-new-first").await?;
        let rule = json!({"name": "gateways", "selector": {"matchLabels": {"app": "gateway"}}, "action": "StartNewFirst"});
        let ids = one_node_each(
            s,
            [("skipped", json!({})), ("awaited", json!({})), ("gateway", json!({"workloads": [rule]}))],
        )
        .await?;
        let [skipped, awaited, gateway] = &ids;
        run_beside(s, awaited, App::new("awaited").annotated("offramp/action", "WaitForCompletion")).await?;
        // Neither node could go by a plain eviction.
        for (id, app) in [
            (skipped, App::new("skipped").annotated("offramp/action", "Skip")),
            (gateway, App::new("gateway")),
        ] {
            s.add_pdb(run_beside(s, id, app).await?.pdb(json!({"maxUnavailable": 0})), 1).await?;
        }
        for id in &ids {
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!([s.outcome(skipped).await?, s.outcome(gateway).await?], [Outcome::Drained; 2]);
        leave(s, &[skipped, gateway]).await?;
        stay(s, &[awaited], Reason::PodCompleting).await?;

        annotate(s, awaited, "offramp/retire", None).await?;
        assert_eq!(s.outcome(awaited).await?, Outcome::Cancelled);
        Ok(())
    });
}
