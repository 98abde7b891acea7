//! The admission policies that tie a NodeClaim to its NodePool's template.

use super::*;

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn the_policies_refuse_a_claim_that_departs_from_its_pools_template() {
    beside_karpenter(async |s| {
        let (pool, other) = (add_apps(s).await?, s.add_node_pool(node_pool("other"), OLD).await?);
        let claim = claim_in(&pool);
        let (labels, owner) = ("/metadata/labels", "/metadata/ownerReferences/0");
        let taints = json!([{"key": "other", "effect": "NoSchedule"}]);
        for (part, field, value, refusal) in [
            ("/spec/nodeClassRef", "name", json!("other"), "the nodeClassRef of"),
            ("/spec", "taints", Value::Null, "the taints of"),
            ("/spec", "taints", taints.clone(), "the taints of"),
            ("/spec", "startupTaints", taints, "the startupTaints of"),
            ("/spec", "expireAfter", Value::Null, "the expireAfter of"),
            ("/spec", "terminationGracePeriod", json!("1s"), "the terminationGracePeriod of"),
            ("/spec", "requirements", json!([]), "the requirements of"),
            ("/spec/requirements/0", "values", json!(["on-demand", "spot"]), "the requirements of"),
            ("/spec/requirements/0", "operator", json!("NotIn"), "the requirements of"),
            (labels, "tier", Value::Null, "the labels of"),
            (labels, "tier", json!("database"), "the labels of"),
            (labels, "unlisted", json!("yes"), "the labels of"),
            (labels, "team", json!("payments"), "the labels of"),
            (labels, "rack", json!("3"), "the labels of"),
            (labels, "karpenter.k8s.aws/ec2nodeclass", json!("other"), "the labels of"),
            ("/metadata/annotations", "example.com/owner", Value::Null, "the annotations of"),
            ("/metadata/annotations", "unlisted", json!("yes"), "the annotations of"),
            (labels, "karpenter.sh/nodepool", Value::Null, "one owner"),
            (labels, "karpenter.sh/nodepool", json!("other"), "one owner"),
            ("/metadata", "ownerReferences", Value::Null, "one owner"),
            (owner, "kind", json!("Node"), "one owner"),
            (owner, "uid", other["metadata"]["uid"].clone(), "the name and the UID"),
            ("/metadata", "finalizers", json!(["example.com/keep"]), "metadata"),
        ] {
            let said = try_to_create(s, &with(&claim, part, field, value)?).await?;
            assert_names(&format!("{part}/{field}: {}", said.stderr), &["Offramp may only", refusal]);
        }
        for (field, value) in [("team", "search"), ("rack", "4"), ("rack", "5")] {
            try_to_create(s, &with(&claim, labels, field, json!(value))?).await?.exiting(0)?;
        }
        try_to_create(s, &claim_in(&other)).await?.exiting(0)?;

        // Karpenter's own claims pass, and are not Offramp's to delete.
        deploy(s, &in_pool("apps", app("web", 1)), 1).await?;
        let karpenters = s.api.list(NODE_CLAIMS).await?.remove(0);
        let said = as_functions(s, "delete --wait=false", &karpenters).await?;
        assert_names(&said.stderr, &["Offramp may only", "offramp/replaces"]);
        as_functions(s, "create --validate=false", &claim).await?.exiting(0)?;
        as_functions(s, "delete --wait=false", &claim).await?.exiting(0)?;

        // No policy can tell that a pool does not exist, but its claims do not last.
        let mut stray = claim_in(&with(&pool, "/metadata", "name", json!("missing"))?);
        stray["metadata"]["name"] = json!("stray");
        assert_names(&try_to_create(s, &stray).await?.stderr, &["the name and the UID"]);
        let stray = with(&stray, owner, "uid", json!("5b1e0c2d-0000-4000-8000-000000000000"))?;
        as_functions(s, "create --validate=false", &stray).await?.exiting(0)?;
        let path = format!("{NODE_CLAIMS}/stray");
        until("the stray claim to go", async || Ok(s.api.find(&path).await?.is_none().then_some(()))).await
    });
}
