//! Taking a cluster down needs no manual step, while emptying one group still honours PDBs.

use offramp_core::{
    Timestamp,
    aws::{ClusterState, HookResult},
    minutes,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{sync::until, workloads::App};
use serde_json::json;

use crate::harness::{age, blocker, pin_on, scenario};

#[test]
fn groups_deleted_one_after_another_release_their_hooks() {
    scenario(async |s| {
        let first = &s.add_attached_group("first", 1).await?[0];
        let last = &s.add_attached_group("last", 1).await?[0];
        let web = s.deploy_on(first, App::new("web"), 2).await?;
        s.add_pdb(web.pdb(json!({"minAvailable": 1})), 2).await?;

        // While the pods have somewhere to go, they go under their PDB.
        s.account.edit(|account| account.delete_group("first"));
        assert_eq!(s.outcome(first).await?, Outcome::Drained);
        s.ready_pods("web", 2).await?;

        s.account.edit(|account| account.delete_group("last"));
        blocker(s, last, Reason::ReplacementUnschedulable).await?;
        let deadline = s.retirement(last).await?.and_then(|status| status.deadline);
        assert!(deadline.is_some_and(|deadline| deadline <= Timestamp::now() + minutes(5)), "{deadline:?}");

        age(s, last, minutes(6)).await?;
        s.hook_answer(last).await?;
        until("both groups to be gone", async || {
            Ok(s.account.read(|account| account.groups.is_empty()).then_some(()))
        })
        .await
    });
}

#[test]
fn a_desired_capacity_of_zero_keeps_pdbs_until_teardown_is_asked_for() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        pin_on(s, id, App::new("ledger")).await?;

        s.account.edit(|account| account.set_desired("workers", 0))?;
        blocker(s, id, Reason::PdbNeverAllows).await?;
        let deadline = s.retirement(id).await?.and_then(|status| status.deadline);
        assert!(deadline.is_some_and(|deadline| deadline > Timestamp::now() + minutes(30)), "{deadline:?}");

        s.offramp("teardown --yes").await?.exiting(0)?;
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        assert_eq!(s.outcome(id).await?, Outcome::Forced);
        Ok(())
    });
}

#[test]
fn a_cluster_that_eks_is_deleting_is_drained_past_its_pdbs() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        pin_on(s, id, App::new("ledger")).await?;
        s.account.edit(|account| {
            account.cluster_state = ClusterState::Deleting;
            account.set_desired("workers", 0)
        })?;
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        assert_eq!(s.outcome(id).await?, Outcome::Forced);
        Ok(())
    });
}
