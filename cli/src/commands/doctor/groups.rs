//! Tags, hooks, and the nodes that nothing protects.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_autoscaling::types::LifecycleHook;
use offramp_aws::preflight::Check;
use offramp_core::{
    InstanceId,
    aws::{
        Instance,
        ownership::{EKS_HOOKS, LAUNCH_HOOK, MANAGED_TAG, Ownership, Scope, TERMINATE_HOOK},
    },
    policy::Mode,
    pool::PoolId,
    text,
};
use offramp_engine::Cluster;

use super::checks::{or_passed, unread, unread_in_cluster};
use crate::commands::attach::{HEARTBEAT_TIMEOUT, propagating_groups};
use crate::connection::{
    Site,
    fleet::{self, GroupState, LAUNCHING, TERMINATING, is_tagged},
    installation::Installation,
};

/// The shortest safe heartbeat timeout in seconds. After a crash, a sweep can take this long to resume a retirement.
const SHORTEST_TIMEOUT: i32 = 180;
const LONGEST_TIMEOUT: i32 = 3600;

pub async fn check(site: &Site, found: &Installation) -> Vec<Check> {
    let nodes = site.cluster().nodes(None).await;
    let ids: Vec<_> = nodes.iter().flatten().filter_map(|node| node.instance.clone()).collect();
    let read = async {
        let (groups, instances) = fleet::survey(site, &found.scope, &ids).await?;
        Ok((fleet::states(site, groups).await?, instances))
    };
    let (groups, instances) = match read.await {
        Ok(fleet) => fleet,
        Err(error) => return vec![unread("groups", &error)],
    };
    let mut checks = [
        judge_groups(found, &groups),
        judge_node_pools(&found.scope, &instances),
        judge_nodes(&found.scope, &groups, &instances, &ids),
    ]
    .concat();
    if groups.iter().any(GroupState::has_tags_in_metadata) {
        match propagating_groups(site).await {
            Ok(propagating) => checks.extend(judge_launches(&found.scope, &groups, &propagating)),
            Err(error) => checks.push(unread("tags", &error)),
        }
    }
    if nodes.is_ok() {
        checks.extend(check_repairs(site, &found.scope, &groups).await);
    }
    checks.extend(nodes.err().map(|error| {
        let detail =
            format!("you cannot list the Nodes, so instances were found by their tags alone: {error}");
        Check::warning(
            "nodes",
            detail,
            "run this as an identity, and from a network, that can reach the cluster",
        )
    }));
    checks
}

async fn check_repairs(site: &Site, scope: &Scope, groups: &[GroupState]) -> Vec<Check> {
    const NAME: &str = "repair";
    const FIX: &str = "leave repair to one of them: switch off the node group's nodeRepairConfig, or set \
                       repair.mode to Report for it";
    let policy = match site.cluster().policy().await {
        Ok(policy) => policy,
        Err(error) => return vec![unread_in_cluster(NAME, &error)],
    };
    let mut checks = Vec::new();
    for state in groups.iter().filter(|state| is_ours(scope, state)) {
        if policy.rules_of(state.instances.first(), Some(&state.group)).repair.mode == Mode::Act {
            let warning = fleet::second_repairer(site, &state.group).await;
            checks.extend(warning.map(|detail| Check::warning(NAME, detail, FIX)));
        }
    }
    checks
}

pub async fn check_undeployed(site: &Site) -> Check {
    const NAME: &str = "functions";
    let scope = Scope::of(&site.name);
    let deploy = format!("run `make deploy CLUSTER={}`, or see docs/install.md", site.name);
    match site.account.all_groups().await {
        Ok(groups) => {
            match text::some_of(groups.iter().filter(|g| is_tagged(&g.tags, &scope)).map(|g| &g.name)) {
                attached if attached.is_empty() => {
                    Check::warning(NAME, "Offramp is not deployed for this cluster", deploy)
                }
                attached => Check::failed(
                    NAME,
                    format!(
                        "Offramp is not deployed, yet it is attached to {attached}, so nothing drains their nodes"
                    ),
                    deploy,
                ),
            }
        }
        Err(error) => unread("groups", &error),
    }
}

fn attach(scope: &Scope, group: &str) -> String {
    let is_plain = group.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let group = if is_plain { group.to_owned() } else { format!("'{}'", group.replace('\'', r"'\''")) };
    format!("run `offramp attach --cluster {} {group}`", scope.cluster)
}

fn is_ours(scope: &Scope, state: &GroupState) -> bool {
    let mut instances = state.instances.iter().map(Some).chain([None]);
    instances.any(|instance| scope.judge(instance, Some(&state.group)) != Ownership::Foreign)
}

fn judge_groups(found: &Installation, groups: &[GroupState]) -> Vec<Check> {
    let scope = &found.scope;
    let groups = || groups.iter().filter(|state| !state.group.deleting);
    let summary = match groups().filter(|state| is_ours(scope, state)).count() {
        0 => "no group is attached".to_owned(),
        ours => format!("correct on {}", text::count(ours, "group")),
    };
    let mut hooks: Vec<_> = groups().flat_map(|state| judge_hooks(found, state)).collect();
    hooks.extend(EKS_HOOKS.into_iter().filter(|hook| scope.owns_hook(hook)).map(|hook| {
        Check::failed(
            "hooks",
            format!("Offramp answers EKS's lifecycle hook {hook}, and so cuts EKS's own work short"),
            "take it out of the stack's Hooks",
        )
    }));
    let tags = groups().filter_map(|state| judge_tags(scope, state)).collect();
    [or_passed(tags, "tags", &summary), or_passed(hooks, "hooks", &summary)].concat()
}

/// Names the NodePools that are attached in part, as they are when their class does not tag new instances.
fn judge_node_pools(scope: &Scope, instances: &[Instance]) -> Vec<Check> {
    let attached: BTreeSet<_> = instances
        .iter()
        .filter(|it| is_tagged(&it.tags, scope))
        .filter_map(Instance::karpenter_pool)
        .collect();
    let check = |pool: &str| {
        let members = instances.iter().filter(|it| it.karpenter_pool() == Some(pool));
        let untagged = members.filter(|it| scope.judge(Some(it), None) == Ownership::Foreign).count();
        let detail = format!(
            "NodePool {pool} has {} without the tag {MANAGED_TAG}",
            text::count(untagged, "instance")
        );
        let command = attach(scope, &PoolId::of_node_pool(pool).argument());
        (untagged > 0).then(|| {
            Check::warning("tags", detail, format!("{command}, and add its lines to the EC2NodeClass"))
        })
    };
    attached.into_iter().filter_map(check).collect()
}

fn judge_launches(scope: &Scope, groups: &[GroupState], propagating: &BTreeSet<String>) -> Vec<Check> {
    let failing =
        groups.iter().filter(|state| state.has_tags_in_metadata() && propagating.contains(&state.group.name));
    let check = |state: &GroupState| {
        let name = &state.group.name;
        let detail = format!(
            "{name} propagates the tag {MANAGED_TAG}, which fails every launch while tags are in instance metadata"
        );
        Check::failed("tags", detail, attach(scope, name))
    };
    failing.map(check).collect()
}

fn judge_tags(scope: &Scope, state: &GroupState) -> Option<Check> {
    const NAME: &str = "tags";
    let (name, tags) = (&state.group.name, &state.group.tags);
    if let Some(other) = state.other_cluster(scope) {
        let detail = format!("{name}, or an instance of it, has tags of both {} and {other}", scope.cluster);
        return Some(Check::failed(NAME, detail, "remove the tag that is wrong"));
    }
    // The stack's IAM policy looks at the group's tags, not its instances'.
    let iam_takes_cluster_tag = !scope.extra_tags.is_empty()
        && (tags.contains_key(&format!("kubernetes.io/cluster/{}", scope.cluster))
            || tags.get("eks:cluster-name") == Some(&scope.cluster));
    if is_ours(scope, state) && !is_tagged(tags, scope) && !iam_takes_cluster_tag {
        let detail = format!(
            "{name} lacks the tag {MANAGED_TAG}, so IAM does not let Offramp answer its lifecycle hooks or resize it"
        );
        return Some(Check::failed(NAME, detail, attach(scope, name)));
    }
    let untagged = state.instances.iter().filter(|instance| !is_tagged(&instance.tags, scope)).count();
    (is_tagged(tags, scope) && untagged > 0 && !state.has_tags_in_metadata()).then(|| {
        let detail = format!(
            "{name} has {} without the tag {MANAGED_TAG}, so IAM does not let Offramp reboot them",
            text::count(untagged, "instance")
        );
        Check::warning(NAME, detail, attach(scope, name))
    })
}

fn judge_hooks(found: &Installation, state: &GroupState) -> Vec<Check> {
    const NAME: &str = "hooks";
    let (scope, group) = (&found.scope, &state.group.name);
    let mut findings = Vec::new();
    let is_ours = is_ours(scope, state);
    for hook in [TERMINATE_HOOK, LAUNCH_HOOK].into_iter().filter(|hook| state.hook(hook).is_some()) {
        let detail = |why| format!("nothing answers the lifecycle hook {hook} on {group}, as {why}");
        if !scope.owns_hook(hook) {
            findings.push(Check::failed(
                NAME,
                detail("the stack does not list it"),
                "add it to the stack's Hooks",
            ));
        } else if !is_ours {
            findings.push(Check::failed(NAME, detail("the group is not tagged"), attach(scope, group)));
        }
    }
    if !is_ours {
        return findings;
    }
    let answered =
        || state.hooks.iter().filter(|hook| hook.lifecycle_hook_name().is_some_and(|n| scope.owns_hook(n)));
    let holds_scale_in = answered().any(|hook| hook.lifecycle_transition() == Some(TERMINATING));
    if !holds_scale_in && findings.is_empty() && state.group.node_group().is_none() && !found.shadow {
        let detail = format!(
            "{group} has no termination lifecycle hook that Offramp answers, so a scale-in is not drained"
        );
        findings.push(Check::failed(NAME, detail, attach(scope, group)));
    }
    findings.extend(answered().filter_map(|hook| {
        let detail = format!(
            "the lifecycle hook {} on {group} {}",
            hook.lifecycle_hook_name()?,
            weakness(hook, state)?
        );
        let fix =
            format!("give it a heartbeat timeout of {HEARTBEAT_TIMEOUT} s and the default result CONTINUE");
        Some(Check::warning(NAME, detail, fix))
    }));
    findings
}

fn weakness(hook: &LifecycleHook, state: &GroupState) -> Option<String> {
    let abandons = hook.default_result() == Some("ABANDON");
    Some(match hook.heartbeat_timeout()? {
        short if short < SHORTEST_TIMEOUT => {
            format!("times out after {short} s, so one failed Lambda invocation can end a drain early")
        }
        long if long > LONGEST_TIMEOUT => format!("would hold an instance for {long} s if Offramp were down"),
        _ if abandons && hook.lifecycle_transition() == Some(LAUNCHING) => {
            "would terminate every new instance if Offramp were down".to_owned()
        }
        _ if abandons && state.group.retains_on_abandon => {
            "would leave terminating instances running if Offramp were down".to_owned()
        }
        _ => return None,
    })
}

fn judge_nodes(
    scope: &Scope,
    groups: &[GroupState],
    instances: &[Instance],
    nodes: &[InstanceId],
) -> Vec<Check> {
    const NAME: &str = "nodes";
    let (mut ours, mut left_to_others) = (0, 0);
    let mut exposed: BTreeMap<Option<&str>, Vec<&InstanceId>> = BTreeMap::new();
    // With the nodes known, an instance that merely bears the cluster's tag, such as a bastion, does not count.
    for instance in
        instances.iter().filter(|i| i.state.is_up() && (nodes.is_empty() || nodes.contains(&i.id)))
    {
        let group =
            groups.iter().map(|state| &state.group).find(|group| instance.group() == Some(&group.name));
        if scope.judge(Some(instance), group) != Ownership::Foreign {
            ours += 1;
        } else if instance.operated_by_aws
            || instance.karpenter_pool().is_some()
            || group.is_some_and(|group| group.node_group().is_some())
        {
            left_to_others += 1;
        } else {
            exposed.entry(instance.group()).or_default().push(&instance.id);
        }
    }
    // Some may be left out on purpose, as during a move from another drainer. All of them is a mistake.
    let finding = if ours == 0 { Check::failed } else { Check::warning };
    let findings = exposed.into_iter().map(|(group, ids)| match group {
        Some(group) => finding(
            NAME,
            format!("Offramp does not look after {} of {group}", text::count(ids.len(), "node")),
            attach(scope, group),
        ),
        None => finding(
            NAME,
            format!("Offramp does not look after {}, in no group", text::some_of(ids)),
            format!("tag each instance offramp/managed={}", scope.cluster),
        ),
    });
    let others = if left_to_others > 0 {
        format!(", and EKS or Karpenter after {left_to_others}")
    } else {
        String::new()
    };
    or_passed(findings.collect(), NAME, format!("Offramp looks after {}{others}", text::count(ours, "node")))
}

#[cfg(test)]
mod tests {
    use offramp_aws::preflight::CheckStatus::{self, Failed, Warning};

    use super::*;
    use crate::commands::doctor::checks::assert_findings;
    use crate::connection::{
        fleet::tests::{MANAGED, OF_DEMO, hook, instance, workers},
        installation::tests::installation,
    };

    #[track_caller]
    fn finds(settings: &[(&str, &str)], state: GroupState, wanted: &[(CheckStatus, &str)]) {
        assert_findings(&judge_groups(&installation(settings), &[state]), wanted);
    }

    fn sound() -> [LifecycleHook; 1] {
        [hook(TERMINATE_HOOK, TERMINATING, 300, "CONTINUE")]
    }

    #[test]
    fn tags_that_iam_would_refuse_or_that_conflict_are_named() {
        finds(&[], workers(&[MANAGED], &[MANAGED], &sound()), &[]);
        finds(&[], workers(&[MANAGED], &[], &sound()), &[(Warning, "1 instance without the tag")]);
        finds(&[], workers(&[OF_DEMO], &[MANAGED], &sound()), &[(Failed, "IAM")]);
        finds(
            &[],
            workers(&[MANAGED], &[("aws:eks:cluster-name", "prod")], &sound()),
            &[(Failed, "demo and prod")],
        );
        let nth = [("OFFRAMP_EXTRA_TAGS", "nth")];
        finds(&nth, workers(&[OF_DEMO], &[("nth", "")], &sound()), &[]);
        finds(
            &nth,
            workers(&[], &[OF_DEMO, ("nth", "")], &sound()),
            &[(Failed, "attach --cluster demo workers")],
        );
    }

    #[test]
    fn a_tag_that_would_fail_every_launch_is_a_fault() {
        let mut groups = [workers(&[MANAGED], &[], &sound())];
        groups[0].instances[0].tags_in_metadata = true;
        let checks = judge_launches(&Scope::of("demo"), &groups, &["workers".to_owned()].into());
        assert_findings(&checks, &[(Failed, "fails every launch")]);
        assert_findings(&judge_groups(&installation(&[]), &groups), &[]);
    }

    #[test]
    fn missing_unanswered_and_fragile_hooks_are_named() {
        let with = |hooks: &[LifecycleHook]| workers(&[MANAGED], &[MANAGED], hooks);
        finds(
            &[],
            with(&[hook("theirs", TERMINATING, 30, "ABANDON")]),
            &[(Failed, "no termination lifecycle hook")],
        );
        finds(&[("OFFRAMP_SHADOW", "true")], with(&[]), &[]);
        finds(&[], workers(&[MANAGED, ("eks:nodegroup-name", "apps")], &[MANAGED], &[]), &[]);
        finds(&[], workers(&[OF_DEMO], &[], &sound()), &[(Failed, "not tagged")]);
        let listed = [("OFFRAMP_HOOKS", "Terminate-LC-Hook")];
        finds(&listed, with(&sound()), &[(Failed, "does not list it"), (Failed, "EKS's own work")]);
        let fragile =
            [hook(TERMINATE_HOOK, TERMINATING, 30, "CONTINUE"), hook(LAUNCH_HOOK, LAUNCHING, 300, "ABANDON")];
        finds(&[], with(&fragile), &[(Warning, "after 30 s"), (Warning, "every new instance")]);
    }

    #[test]
    fn nodes_that_nothing_protects_are_named_by_group() {
        let (scope, group) = (Scope::of("demo"), workers(&[OF_DEMO], &[], &[]));
        let mut instances = [
            group.instances[0].clone(),
            instance(2, &[("karpenter.sh/nodepool", "a")]),
            instance(3, &[OF_DEMO]),
        ];
        let groups = [group];
        let wanted = [(Failed, "i-00000000000000003, in no group"), (Failed, "1 node of workers")];
        assert_findings(&judge_nodes(&scope, &groups, &instances, &[]), &wanted);
        assert_findings(&judge_nodes(&scope, &groups, &instances, &[InstanceId::numbered(2)]), &[]);
        instances[2] = instance(3, &[MANAGED]);
        assert_findings(&judge_nodes(&scope, &groups, &instances, &[]), &[(Warning, "1 node of workers")]);
    }

    #[test]
    fn a_name_in_a_suggested_command_is_quoted_for_the_shell() {
        assert!(attach(&Scope::of("demo"), "a b'$(c)").contains(r"'a b'\''$(c)'"));
    }
}
