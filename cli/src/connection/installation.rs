//! Finds a cluster's functions by their settings, whichever stack made them.

use std::collections::HashMap;

use aws_sdk_lambda::types::FunctionConfiguration;
use offramp_aws::{call::AwsCall, preflight::Role};
use offramp_core::aws::ownership::{Scope, split_list};
use offramp_engine::Result;

use super::site::Site;

#[derive(Debug, Clone)]
pub struct InstalledFunction {
    pub role: Role,
    pub name: String,
    pub arn: String,
    pub in_vpc: bool,
    pub variables: HashMap<String, String>,
}

impl InstalledFunction {
    fn of(cluster: &str, found: FunctionConfiguration) -> Option<Self> {
        let variables = found.environment?.variables?;
        let is = |name: &str, wanted: &str| variables.get(name).is_some_and(|value| value.trim() == wanted);
        let role = Role::ALL.into_iter().find(|role| is("OFFRAMP_FUNCTION", role.name()));
        Some(Self {
            role: role.filter(|_| is("OFFRAMP_CLUSTER", cluster))?,
            name: found.function_name?,
            arn: found.function_arn?,
            in_vpc: found.vpc_config.is_some_and(|vpc| !vpc.subnet_ids().is_empty()),
            variables,
        })
    }

    /// Returns an environment variable of the function, or an empty string if it is unset.
    pub fn setting(&self, name: &str) -> &str {
        self.variables.get(name).map_or("", |value| value.trim())
    }
}

/// A cluster's functions, of which there is at least one, and their settings.
#[derive(Debug, Clone)]
pub struct Installation {
    pub functions: Vec<InstalledFunction>,
    pub scope: Scope,
    pub shadow: bool,
    pub wake_queue_url: String,
}

impl Installation {
    pub async fn find(site: &Site) -> Result<Option<Self>> {
        let request = aws_sdk_lambda::Client::new(site.account.config()).list_functions();
        let functions = AwsCall::patient("lambda:ListFunctions").pages(
            |marker| request.clone().set_marker(marker).send(),
            |page| {
                let all = page.functions.into_iter().flatten();
                (all.filter_map(|found| InstalledFunction::of(&site.name, found)).collect(), page.next_marker)
            },
        );
        Ok(Self::of(&site.name, functions.await?))
    }

    /// Returns the installation, or `None` without functions. An invalid setting is left for the preflight to report.
    pub fn of(cluster: &str, mut functions: Vec<InstalledFunction>) -> Option<Self> {
        functions.sort_by(|a, b| (a.role, &a.name).cmp(&(b.role, &b.name)));
        let first = functions.first()?;
        let mut scope = Scope::of(cluster);
        scope.extra_tags = split_list(first.setting("OFFRAMP_EXTRA_TAGS")).flat_map(str::parse).collect();
        if !first.setting("OFFRAMP_HOOKS").is_empty() {
            scope.hooks = split_list(first.setting("OFFRAMP_HOOKS")).map(str::to_owned).collect();
        }
        let shadow = first.setting("OFFRAMP_SHADOW").eq_ignore_ascii_case("true");
        let wake_queue_url = first.setting("OFFRAMP_WAKE_QUEUE_URL").to_owned();
        Some(Self { functions, scope, shadow, wake_queue_url })
    }

    pub fn function(&self, role: Role) -> Option<&InstalledFunction> {
        self.functions.iter().find(|function| function.role == role)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn installation(settings: &[(&str, &str)]) -> Installation {
        let function = |role: Role| InstalledFunction {
            role,
            name: role.name().into(),
            arn: format!("arn:{}", role.name()),
            in_vpc: false,
            variables: settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
        };
        Installation::of("demo", Role::ALL.map(function).into()).unwrap()
    }
}
