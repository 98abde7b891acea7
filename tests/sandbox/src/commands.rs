//! Running `offramp` and `kubectl` against a sandbox, as a person would.

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Child};

use crate::{
    Sandbox,
    identity::Principal,
    kubernetes::User,
    programs,
    sync::{PATIENCE, lock, until},
};

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// What it printed, if it exited with this code.
    pub fn exiting(self, code: i32) -> Result<String> {
        ensure!(
            self.code == Some(code),
            "exit code {:?}, not {code}:\n{}{}",
            self.code,
            self.stdout,
            self.stderr
        );
        Ok(self.stdout)
    }

    pub fn json(self) -> Result<Value> {
        Ok(serde_json::from_str(&self.exiting(0)?)?)
    }
}

impl Sandbox {
    /// With an administrator's kubeconfig and AWS credentials. Arguments are split at spaces.
    pub async fn offramp(&self, arguments: &str) -> Result<Output> {
        self.offramp_as(User::Administrator, arguments).await
    }

    /// A developer has a kubeconfig and nothing of AWS.
    pub async fn offramp_as(&self, user: User, arguments: &str) -> Result<Output> {
        self.run(&programs::built("offramp")?, user, arguments, "").await
    }

    pub async fn kubectl(&self, arguments: &str) -> Result<Output> {
        self.run(&programs::kubernetes("kubectl")?, User::Administrator, arguments, "").await
    }

    pub async fn shell(&self, script: &str) -> Result<Output> {
        self.run(Path::new("/bin/bash"), User::Administrator, "-e -o pipefail", script).await
    }

    /// One of [`programs::tool`].
    pub async fn tool(&self, name: &str, arguments: &str, input: &str) -> Result<Output> {
        self.run(&programs::tool(name)?, User::Administrator, arguments, input).await
    }

    /// `offramp manifest FLAGS | kubectl apply -f -`
    pub async fn install(&self, flags: &str) -> Result<()> {
        let older = if self.has_admission_policies().await? { "" } else { "--no-admission-policy" };
        let manifest =
            self.offramp_as(User::System, &format!("manifest {flags} {older}")).await?.exiting(0)?;
        self.apply_manifest(&manifest).await
    }

    /// Kubernetes 1.29 has none.
    pub async fn has_admission_policies(&self) -> Result<bool> {
        Ok(self
            .api
            .find("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies")
            .await?
            .is_some())
    }

    pub async fn apply_manifest(&self, manifest: &str) -> Result<()> {
        self.run(&programs::kubernetes("kubectl")?, User::System, "apply -f -", manifest)
            .await?
            .exiting(0)?;
        for resource in ["retirements", "retirementpolicies", "rolls", "pauses"] {
            let path = format!("/apis/offramp.internal/v1/{resource}");
            until(&path, async || Ok(self.api.find(&path).await.ok().flatten())).await?;
        }
        Ok(())
    }

    /// Starts a command that goes on until its process is dropped.
    pub fn start_offramp(&self, user: User, arguments: &str) -> Result<Child> {
        self.spawn(&programs::built("offramp")?, user, arguments)
    }

    /// Each command that has been started, such as `offramp status --all`.
    pub fn command_lines(&self) -> Vec<String> {
        lock(&self.command_lines).clone()
    }

    fn spawn(&self, program: &Path, user: User, arguments: &str) -> Result<Child> {
        let name = program.file_name().unwrap_or_default().display();
        lock(&self.command_lines).push(format!("{name} {arguments}"));
        let mut command = tokio::process::Command::from(self.plane.janitor.command(program));
        command.args(arguments.split_whitespace()).env("KUBECONFIG", self.plane.kubeconfig(user));
        command.envs(Principal::Operator.environment(&self.endpoint).into_iter().filter(|(name, _)| {
            user != User::Developer || ["AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED"].contains(&&**name)
        }));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        Ok(command.spawn()?)
    }

    async fn run(&self, program: &Path, user: User, arguments: &str, input: &str) -> Result<Output> {
        let mut process = self.spawn(program, user, arguments)?;
        process.stdin.take().context("no standard input")?.write_all(input.as_bytes()).await?;
        let output = tokio::time::timeout(PATIENCE, process.wait_with_output()).await;
        let output = output.with_context(|| format!("{} {arguments} did not end", program.display()))??;
        let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        Ok(Output { code: output.status.code(), stdout, stderr })
    }
}
