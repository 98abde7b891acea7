//! The functions' settings that shape what they say.

use offramp_sandbox::{identity::arn, sync::until};
use serde_json::Value;

use crate::{
    harness::{scale_in, scenario},
    visibility::Webhook,
};

#[test]
fn a_webhook_gets_slacks_blocks_or_a_templates_body() {
    scenario(async |s| {
        let webhook = Webhook::start(s, &arn("ssm", "parameter/webhook")).await?;
        let ids = s.add_attached_group("workers", 2).await?;
        // Slack would otherwise hear nothing of a clean scale-in.
        s.sweeper.set("OFFRAMP_WEBHOOK_MESSAGES", "all");
        let mut bodies = Vec::new();
        for (id, format, template) in
            [(&ids[0], "slack", ""), (&ids[1], "template", r#"{"about": "{{ instance }}"}"#)]
        {
            s.sweeper.set("OFFRAMP_WEBHOOK_FORMAT", format);
            s.sweeper.set("OFFRAMP_WEBHOOK_TEMPLATE", template);
            scale_in(s, id)?;
            s.outcome(id).await?;
            s.sweep().await?;
            bodies.push(webhook.body_with(id.as_str()).await?);
        }
        assert_eq!(bodies[0]["blocks"][0]["text"]["type"], "plain_text");
        assert_eq!(bodies[1], serde_json::json!({"about": ids[1]}));
        Ok(())
    });
}

#[test]
fn the_log_level_silences_lines_and_no_metric() {
    scenario(async |s| {
        s.add_attached_group("workers", 1).await?;
        for (sweeps, level) in [(1, "error"), (2, "info")] {
            s.set("OFFRAMP_LOG_LEVEL", level);
            s.sweep().await?;
            until(&format!("the lines at the level {level}"), async || {
                let lines: Vec<Value> =
                    s.sweeper.log().iter().map(|line| line.parse()).collect::<Result<_, _>>()?;
                let count = |field: &str| lines.iter().filter(|line| !line[field].is_null()).count();
                Ok((count("StuckDrains") == sweeps && count("summary") == sweeps - 1).then_some(()))
            })
            .await?;
        }
        Ok(())
    });
}
