//! The ways in which the AWS CLI's profiles sign in.

use crate::{
    Ran, Rig,
    stub::{self, Stub},
};

const KEYS: &str = "aws_access_key_id = AKIDEXAMPLE\naws_secret_access_key = made-up-secret";
const ROLE: &str = "role_arn = arn:aws:iam::123456789012:role/operator\nsource_profile = base";

/// Runs `detach` with nothing but the profile to go by. It gets as far as the missing group if it has signed in.
async fn with_profile(rig: &Rig, sts: &str, settings: &str) -> Ran {
    let home = tempfile::tempdir().unwrap();
    let config = home.path().join("config");
    let profiles = format!("[profile base]\n{KEYS}\n[profile work]\nregion = eu-west-1\n{settings}\n");
    std::fs::write(&config, profiles).unwrap();
    let mut command = rig.command("detach no-such-group --cluster demo --profile work");
    Ran::of(command.env("AWS_CONFIG_FILE", &config).env("HOME", home.path()).env("AWS_ENDPOINT_URL_STS", sts))
        .await
}

#[tokio::test]
async fn an_assumed_role_and_a_slow_credential_process_sign_in() {
    let rig = Rig::start().await;
    let folder = tempfile::tempdir().unwrap();
    let (script, runs) = (folder.path().join("sign-in"), folder.path().join("runs"));
    let answer = r#"{"Version": 1, "AccessKeyId": "AKIDEXAMPLE", "SecretAccessKey": "made-up-secret"}"#;
    // Longer than both a call's limit and the SDK's own.
    std::fs::write(&script, format!("echo >>{}; /bin/sleep 7; echo '{answer}'", runs.display())).unwrap();
    let signed_in = with_profile(&rig, &rig.moto.url, KEYS).await;
    signed_in.ends(signed_in.code, &["no-such-group"]);
    for settings in [ROLE.to_owned(), format!("credential_process = /bin/sh {}", script.display())] {
        let ran = with_profile(&rig, &rig.moto.url, &settings).await;
        assert_eq!((ran.code, ran.err), (signed_in.code, signed_in.err.clone()), "{settings}");
    }
    assert_eq!(std::fs::read_to_string(runs).unwrap().lines().count(), 1);
}

#[tokio::test]
async fn what_only_the_aws_cli_can_do_is_named_with_the_way_round_it() {
    let rig = Rig::start().await;
    let sts = Stub::start(|asked, _| stub::error(asked, 403, "AccessDenied", "not authorized")).await;
    for (settings, cause) in [
        (format!("{ROLE}\nmfa_serial = arn:aws:iam::123456789012:mfa/operator"), "mfa_serial"),
        ("login_session = arn:aws:iam::123456789012:user/operator".to_owned(), "login_session"),
    ] {
        with_profile(&rig, &sts.url, &settings).await.ends(1, &[cause, "aws configure export-credentials"]);
    }
}
