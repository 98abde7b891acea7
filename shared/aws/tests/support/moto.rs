//! A moto server of a test's own, with a small account in it.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
};

use aws_sdk_autoscaling::types::{LaunchTemplateSpecification, Tag};
use aws_sdk_ec2::types::{InstanceType, RequestLaunchTemplateData};
use aws_sdk_eks::types::VpcConfigRequest;
use offramp_aws::Account;

pub const ROLE: &str = "arn:aws:iam::123456789012:role/test";

pub struct Moto {
    pub url: String,
    pub account: Arc<Account>,
    server: Child,
}

impl Drop for Moto {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

impl Moto {
    pub fn start() -> Self {
        let root =
            Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().find(|dir| dir.join("Cargo.lock").exists());
        let mut server = Command::new(root.unwrap().join(".tools/venv/bin/moto_server"))
            .args(["--host", "127.0.0.1", "--port", "0"])
            .env_clear()
            .envs([("AWS_EC2_METADATA_DISABLED", "true"), ("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")])
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .expect("moto is missing; install it with: scripts/install-tools.sh python");
        let mut lines = BufReader::new(server.stderr.take().unwrap()).lines().map_while(Result::ok);
        let url = lines.find_map(|line| Some(line.split_once("Running on ")?.1.trim().to_owned()));
        let url = url.expect("moto did not start; reinstall it with: scripts/install-tools.sh python");
        std::thread::spawn(move || lines.for_each(drop));
        Self { account: Account::new(&super::stub::config(&url)).unwrap(), url, server }
    }

    pub async fn add_cluster(&self, name: &str) {
        let vpc = VpcConfigRequest::builder().endpoint_public_access(true).build();
        self.account
            .eks()
            .create_cluster()
            .name(name)
            .role_arn(ROLE)
            .resources_vpc_config(vpc)
            .send()
            .await
            .unwrap();
    }

    /// A group with a launch template of the same name, and a maximum of twice its size.
    pub async fn add_group(&self, name: &str, size: i32, tags: &[(&str, &str)]) {
        let data = RequestLaunchTemplateData::builder()
            .image_id("ami-12345678")
            .instance_type(InstanceType::M5Large);
        let template = self.account.ec2().create_launch_template().launch_template_name(name);
        template.launch_template_data(data.build()).send().await.unwrap();
        let template = LaunchTemplateSpecification::builder().launch_template_name(name).version("$Latest");
        let tag = |(key, value): &(&str, &str)| {
            Tag::builder().key(*key).value(*value).propagate_at_launch(true).build()
        };
        let group = self.account.autoscaling().create_auto_scaling_group().auto_scaling_group_name(name);
        let group = group.launch_template(template.build()).availability_zones("eu-west-1a");
        let group = group.min_size(0).max_size(2 * size).desired_capacity(size);
        group.set_tags(Some(tags.iter().map(tag).collect())).send().await.unwrap();
    }
}
