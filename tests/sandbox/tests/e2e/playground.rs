//! What `make sandbox` can play.

use offramp_sandbox::{
    identity::CLUSTER,
    playground::{Playground, Start},
    sync::until,
};

use crate::harness::{SWEEP_PAUSE, assert_names, scenario};

#[test]
fn it_passes_the_doctor_and_plays_a_bad_image_with_its_chat_message_and_more_groups() {
    scenario(async |s| {
        let playground = Playground::furnish(s, Start::Installed).await?;
        let doctor = format!("doctor --cluster {CLUSTER}");
        assert_names(&s.offramp(&doctor).await?.exiting(0)?, &["0 warnings"]);
        playground.obey("deploy shadow").await?;
        assert_names(&s.offramp(&doctor).await?.exiting(0)?, &["shadow mode"]);
        playground.obey("deploy").await?;

        assert_names(&playground.obey("publish").await?, &["ami-0a0a0000000000001"]);
        playground.obey("group next").await?;
        assert!(
            playground.obey("group next").await.is_err() && playground.obey("spot nowhere").await.is_err()
        );
        playground.obey("managed system").await?;
        for roll in ["workers --to next", "system"] {
            s.offramp(&format!("roll {roll} --dry-run")).await?.exiting(0)?;
        }

        playground.obey("publish-bad").await?;
        s.offramp("roll workers --yes --no-wait").await?.exiting(0)?;
        s.keep_sweeping(SWEEP_PAUSE);
        let names_the_crash = |message: &String| message.contains("CrashLoopBackOff");
        until("a chat message", async || Ok(playground.chat().into_iter().find(names_the_crash))).await?;
        assert_names(&playground.obey("log").await?, &[r#""function":"sweeper""#]);
        Ok(())
    });
}
