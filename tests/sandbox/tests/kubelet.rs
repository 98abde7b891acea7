//! The simulated kubelets, as the API server shows them.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::api::WatchEvent;
use offramp_sandbox::{
    Pace, Sandbox,
    kubernetes::{CRASH_AFTER_MS, ControlPlane, Controllers, Delays, STOP_AFTER_MS},
    sync::{PATIENCE, until},
    workloads::{App, PODS, is_ready},
};
use serde_json::Value;

/// A pod's states from its creation on: the phase, whether it is Ready, its restarts and its exit code.
async fn history(s: &Sandbox, created: &Value, length: usize) -> Result<Vec<String>> {
    let [name, version] =
        ["name", "resourceVersion"].map(|key| created["metadata"][key].as_str().unwrap_or_default());
    let path = format!("{PODS}?fieldSelector=metadata.name%3D{name}");
    let (mut changes, mut states) = (pin!(s.api.watch::<Value>(&path, version).await?), Vec::new());
    while states.len() < length {
        states.push(
            match tokio::time::timeout(PATIENCE, changes.next()).await?.context("the watch broke")? {
                WatchEvent::Modified(pod) => {
                    let (phase, container) =
                        (pod["status"]["phase"].as_str(), &pod["status"]["containerStatuses"][0]);
                    let (restarts, code) =
                        (&container["restartCount"], &container["state"]["terminated"]["exitCode"]);
                    format!("{} {} {restarts} {code}", phase.unwrap_or_default(), is_ready(&pod))
                }
                _ => "gone".into(),
            },
        );
        states.dedup();
    }
    Ok(states)
}

#[tokio::test(flavor = "multi_thread")]
async fn pods_crash_stop_and_outlast_their_host_as_real_ones_do() -> Result<()> {
    let s = &Sandbox::start(Arc::new(ControlPlane::start(Controllers::On).await?), Pace::Quick).await?;
    s.switch_intake(false);
    let id = &s.add_attached_group("workers", 1).await?[0];
    let create = async |app: App| s.api.create(app.pod(app.name(), &s.node_name(id))).await;

    let crashing = create(App::new("crashing").annotated(CRASH_AFTER_MS, "300")).await?;
    assert_eq!(
        history(s, &crashing, 4).await?,
        ["Running true 0 null", "Running false 0 null", "Running true 1 null", "Running false 1 null"]
    );

    let slow = App::new("slow").annotated(STOP_AFTER_MS, "600000").with_grace(1);
    for (app, last) in [(App::new("quick"), "Succeeded false 0 0"), (slow, "Failed false 0 137")] {
        let pod = create(app.clone()).await?;
        s.ready_pods(app.name(), 1).await?;
        s.api.delete(&format!("{PODS}/{}", app.name())).await?;
        assert_eq!(history(s, &pod, 3).await?, ["Running true 0 null", last, "gone"]);
    }

    // The power goes between a pod's last status and its removal.
    let hour = Duration::from_secs(3600);
    s.kubelet.set_delays(Delays { removal: Some(3_600_000..3_600_001), unknown: hour, orphans: hour });
    let orphan = create(App::new("orphan")).await?;
    s.ready_pods("orphan", 1).await?;
    s.api.delete(&format!("{PODS}/orphan")).await?;
    assert_eq!(history(s, &orphan, 2).await?[1], "Succeeded false 0 0");
    s.nodes.kill_kubelet(id);
    until("the kubelet's death", async || Ok((!s.kubelet.casualties().is_empty()).then_some(()))).await?;
    assert!(is_ready(&s.node(id).await?));

    s.kubelet.set_delays(Delays::QUICK);
    s.nodes_settled().await?;
    assert!(!is_ready(&s.node(id).await?) && s.api.find(&format!("{PODS}/orphan")).await?.is_some());
    s.account.edit(|account| account.terminate_instance(id))?;
    assert_eq!(history(s, &orphan, 3).await?[2], "gone");
    Ok(())
}
