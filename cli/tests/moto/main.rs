//! `attach`, `detach` and `doctor` against moto. EKS and Lambda are scripted: moto's cluster has an endpoint
//! that is not on loopback, and its functions need Docker.

#![allow(clippy::unwrap_used, reason = "a failed set-up fails the test")]

mod attach;
mod doctor;
#[allow(dead_code)]
#[path = "../../../shared/aws/tests/support/moto.rs"]
mod moto;
mod sign_in;
#[allow(dead_code)]
#[path = "../../../shared/aws/tests/support/stub.rs"]
mod stub;

use std::{
    process::Stdio,
    sync::{Arc, Mutex},
};

use aws_sdk_sqs::config as sdk;
use moto::Moto;
use serde_json::{Value, json};
use stub::Stub;
use tokio::process::Command;

const OF_DEMO: (&str, &str) = ("kubernetes.io/cluster/demo", "owned");

struct Rig {
    moto: Moto,
    scripted: Stub,
    /// What Lambda answers, by a part of the request's path.
    lambda: Arc<Mutex<Vec<(&'static str, Value)>>>,
}

struct Ran {
    code: i32,
    out: String,
    err: String,
}

impl Rig {
    /// The cluster `demo` exists but has no endpoint, and no function is deployed.
    async fn start() -> Self {
        let lambda = Arc::new(Mutex::new(Vec::<(&str, Value)>::new()));
        let answers = lambda.clone();
        let scripted = Stub::start(move |asked, _| {
            let access = json!({"authenticationMode": "API"});
            let vpc = json!({"endpointPublicAccess": true});
            let answer = match asked.path.as_str() {
                "/clusters/demo" => json!({"cluster": {"accessConfig": access, "resourcesVpcConfig": vpc}}),
                path if path.starts_with("/clusters/") => {
                    return stub::error(asked, 404, "ResourceNotFoundException", "");
                }
                path => answers
                    .lock()
                    .unwrap()
                    .iter()
                    .find(|(part, _)| path.contains(part))
                    .map_or(json!({}), |a| a.1.clone()),
            };
            (200, answer.to_string())
        });
        Self { moto: Moto::start(), scripted: scripted.await, lambda }
    }

    /// It has neither credentials nor a region.
    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_offramp"));
        command.args(args.split(' ')).env_clear().stdin(Stdio::null()).envs([
            ("PATH", "/bin"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ENDPOINT_URL", &self.moto.url),
            ("AWS_ENDPOINT_URL_EKS", &self.scripted.url),
            ("AWS_ENDPOINT_URL_LAMBDA", &self.scripted.url),
        ]);
        command
    }

    async fn offramp(&self, args: &str) -> Ran {
        Ran::of(self.command(args).envs([
            ("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"),
            ("AWS_SECRET_ACCESS_KEY", "made-up-secret"),
            ("AWS_REGION", "eu-west-1"),
        ]))
        .await
    }
}

impl Ran {
    async fn of(command: &mut Command) -> Self {
        let output = command.output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
    }

    /// Looks in both outputs, across line breaks.
    #[track_caller]
    fn ends(&self, code: i32, phrases: &[&str]) {
        let all = format!("{}{}", self.out, self.err);
        println!("{all}");
        let words = all.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(self.code, code);
        phrases.iter().for_each(|phrase| assert!(words.contains(phrase), "no {phrase:?}"));
    }
}
