//! An EKS managed node group, and EKS's own update of it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::LaunchTemplate;

/// A managed node group, with what it could be updated to.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeGroup {
    pub name: String,
    /// EKS is creating, updating or deleting it.
    pub is_busy: bool,
    /// Such as `AL2023_x86_64_STANDARD`, or `CUSTOM`.
    pub ami_type: String,
    /// Its Kubernetes version, such as `1.33`.
    pub version: String,
    /// Its AMI's release, such as `1.33.5-20251103`.
    pub release: String,
    /// Its owner's launch template, and the version in use. EKS's own template is not shown.
    pub template: Option<(LaunchTemplate, u64)>,
    pub cluster_version: String,
    pub cluster_is_updating: bool,
    /// The release that AWS recommends for its AMI type at the cluster's version, if it has one.
    pub recommended_release: Option<String>,
}

/// The versions to which an update is pinned. A custom AMI takes only the template's.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeGroupVersions {
    /// The Kubernetes version.
    pub version: Option<String>,
    /// The AMI's release.
    pub release_version: Option<String>,
    pub launch_template_id: Option<String>,
    pub launch_template_version: Option<u64>,
}

/// A call of `UpdateNodegroupVersion`. It has no way to ask for `force`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpdateRequest {
    pub node_group: String,
    pub to: NodeGroupVersions,
    /// Makes a repeat of the call start no second update.
    pub client_token: String,
}

/// What `DescribeUpdate` says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum UpdateState {
    InProgress,
    Successful,
    /// It failed or was cancelled, with these errors.
    Failed(Vec<String>),
}

impl NodeGroup {
    pub fn has_custom_ami(&self) -> bool {
        self.ami_type == "CUSTOM"
    }

    /// Returns the versions that it has now, as an update would name them.
    pub fn versions(&self) -> NodeGroupVersions {
        let unless_custom = |version: &String| (!self.has_custom_ami()).then(|| version.clone());
        NodeGroupVersions {
            version: unless_custom(&self.version),
            release_version: unless_custom(&self.release),
            launch_template_id: self.template.as_ref().map(|(template, _)| template.id.clone()),
            launch_template_version: self.template.as_ref().map(|(_, version)| *version),
        }
    }

    /// Returns the public SSM parameter that names its recommended release, if its AMI type has one.
    pub fn release_parameter(&self) -> Option<String> {
        let version = &self.cluster_version;
        let linux = |image: &str| {
            Some(format!("/aws/service/eks/optimized-ami/{version}/{image}/recommended/release_version"))
        };
        let ami_type = self.ami_type.to_lowercase().replace("x86_64", "x86").replace("arm_64", "arm64");
        let architecture = |word: &str| if word == "x86" { "x86_64".to_owned() } else { word.to_owned() };
        match Vec::from_iter(ami_type.split('_')).as_slice() {
            ["al2023", processor, kind] => {
                linux(&format!("amazon-linux-2023/{}/{kind}", architecture(processor)))
            }
            ["al2", "x86"] => linux("amazon-linux-2"),
            ["al2", "x86", kind] | ["al2", kind] => linux(&format!("amazon-linux-2-{kind}")),
            ["bottlerocket", processor, kinds @ ..] => Some(format!(
                "/aws/service/bottlerocket/aws-k8s-{}/{}/latest/image_version",
                [&[version.as_str()][..], kinds].concat().join("-"),
                architecture(processor)
            )),
            ["windows", edition @ ("core" | "full"), year, _] => Some(format!(
                "/aws/service/ami-windows-latest/Windows_Server-{year}-English-{}-EKS_Optimized-{version}",
                if *edition == "core" { "Core" } else { "Full" }
            )),
            _ => None,
        }
    }

    /// Returns the release in that parameter's value. For Windows it is one field of a JSON object.
    pub fn release_in(&self, value: &str) -> Option<String> {
        if !self.ami_type.starts_with("WINDOWS") {
            return Some(value.to_owned());
        }
        serde_json::from_str::<serde_json::Value>(value).ok()?["release_version"].as_str().map(Into::into)
    }
}

impl fmt::Display for NodeGroupVersions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let template = self.launch_template_id.as_ref().zip(self.launch_template_version);
        let parts = [
            self.version.as_ref().map(|version| format!("Kubernetes {version}")),
            self.release_version.as_ref().map(|release| format!("release {release}")),
            template.map(|(id, version)| format!("launch template {id} version {version}")),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_type(ami_type: &str) -> NodeGroup {
        NodeGroup { ami_type: ami_type.into(), cluster_version: "1.32".into(), ..NodeGroup::default() }
    }

    #[test]
    fn each_ami_type_has_its_parameter() {
        for (ami_type, part) in [
            ("AL2023_x86_64_STANDARD", "/1.32/amazon-linux-2023/x86_64/standard/recommended/release_version"),
            ("AL2023_ARM_64_NVIDIA", "/1.32/amazon-linux-2023/arm64/nvidia/recommended/"),
            ("AL2_x86_64", "/1.32/amazon-linux-2/recommended/"),
            ("AL2_x86_64_GPU", "/1.32/amazon-linux-2-gpu/recommended/"),
            ("AL2_ARM_64", "/1.32/amazon-linux-2-arm64/recommended/"),
            ("BOTTLEROCKET_x86_64", "/bottlerocket/aws-k8s-1.32/x86_64/latest/image_version"),
            ("BOTTLEROCKET_ARM_64_FIPS", "/aws-k8s-1.32-fips/arm64/latest/"),
            ("WINDOWS_FULL_2022_x86_64", "/Windows_Server-2022-English-Full-EKS_Optimized-1.32"),
        ] {
            let parameter = of_type(ami_type).release_parameter().unwrap();
            assert!(parameter.contains(part), "{ami_type}: {parameter}");
        }
        assert_eq!(["CUSTOM", "AL2027"].map(|it| of_type(it).release_parameter()), [None, None]);
    }

    #[test]
    fn a_windows_release_is_a_field_of_the_value() {
        let windows = of_type("WINDOWS_CORE_2019_x86_64");
        assert_eq!(
            windows.release_in(r#"{"release_version": "1.32-2026.01.13"}"#).unwrap(),
            "1.32-2026.01.13"
        );
        assert_eq!(windows.release_in("ami-0123"), None);
    }
}
