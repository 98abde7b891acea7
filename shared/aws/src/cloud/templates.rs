//! Launch templates, and the AMIs that their SSM parameters name.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use aws_sdk_ec2::types::{self, Filter};
use offramp_core::aws::{Group, LaunchSource, LaunchTemplate};
use offramp_engine::{ApiErrorKind, Batcher, Result};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use super::{ec2::VALUES_IN_A_FILTER, in_batches};
use crate::{
    Account,
    call::{AwsCall, CallFailure},
};

const DESCRIBE: AwsCall = AwsCall::repeatable("ec2:DescribeLaunchTemplates");
const DESCRIBE_VERSIONS: AwsCall = AwsCall::repeatable("ec2:DescribeLaunchTemplateVersions");
const TEMPLATE_NOT_FOUND: &str = "InvalidLaunchTemplateId.NotFound";
const VERSION_NOT_FOUND: &str = "InvalidLaunchTemplateId.VersionNotFound";
const BY_PARAMETER: &str = "resolve:ssm:";
const PAGE: i32 = 200;
/// How many calls about one template run at once. EC2 allows a burst of 100 calls of one kind, then 20 a second.
const SINGLE_CALLS_AT_ONCE: usize = 4;

/// The AMI that a parameter names, or why that cannot be known.
type Resolved = Result<String, String>;

pub struct Templates {
    account: Arc<Account>,
    /// The lookup by name, in which groups that are read concurrently share one call.
    by_name: Batcher<String, types::LaunchTemplate>,
    /// Each `ImageId` as written, by template id and version. EC2 never changes a version, nor uses its number again.
    images: Mutex<BTreeMap<(String, u64), String>>,
    /// The limit on concurrent calls that ask about one template.
    single_calls: Semaphore,
    /// The lookups under way, by parameter. An answer lasts only while a group waits for it, as the value may change.
    resolving: Mutex<BTreeMap<String, Weak<OnceCell<Resolved>>>>,
}

impl Templates {
    pub fn new(account: Arc<Account>) -> Self {
        let by_name = Batcher::new(&account, |account, names| async move {
            in_batches(&names, VALUES_IN_A_FILTER, |names| named(&account, names)).await
        });
        let single_calls = Semaphore::new(SINGLE_CALLS_AT_ONCE);
        Self { account, by_name, images: Mutex::default(), single_calls, resolving: Mutex::default() }
    }

    /// Returns the group's launch templates, leaving out deleted ones.
    pub async fn of(&self, group: &Group) -> Result<Vec<LaunchTemplate>> {
        let mut templates: Vec<LaunchTemplate> = Vec::new();
        for source in group.launch_sources() {
            let LaunchSource::Template { id, name, .. } = source else { continue };
            if !templates.iter().any(|known| known.is_named_by(source)) {
                templates.extend(self.versions_of(id, name).await?);
            }
        }
        for template in &mut templates {
            let used = group.launch_sources().filter(|source| template.is_named_by(source));
            let number = |source: &LaunchSource| match source {
                LaunchSource::Template { version, .. } => template.number_of(version),
                LaunchSource::Configuration(_) => None,
            };
            for version in used.filter_map(number).collect::<BTreeSet<_>>() {
                let image = self.parameter_image(&template.id, version).await?;
                template.parameter_images.extend(image.map(|image| (version, image)));
                let written = self.images.lock().get(&(template.id.clone(), version)).cloned();
                let name = written.as_deref().and_then(|image| image.strip_prefix(BY_PARAMETER));
                template.parameters.extend(name.map(|name| (version, name.to_owned())));
            }
        }
        Ok(templates)
    }

    /// Returns a template with its default and latest versions, unless it is deleted.
    pub async fn versions_of(&self, id: &str, name: &str) -> Result<Option<LaunchTemplate>> {
        self.describe(id, name).await?.map(template).transpose()
    }

    /// Describes a template by id or name, whichever Auto Scaling gives. Only a call for it alone proves it deleted.
    async fn describe(&self, id: &str, name: &str) -> Result<Option<types::LaunchTemplate>> {
        let is_it = |found: &types::LaunchTemplate| match id {
            "" => found.launch_template_name() == Some(name),
            id => found.launch_template_id() == Some(id),
        };
        if let Some(found) = self.by_name.find(name.to_owned(), is_it).await? {
            return Ok(Some(found));
        }
        let request = self.account.ec2().describe_launch_templates();
        let request =
            if id.is_empty() { request.launch_template_names(name) } else { request.launch_template_ids(id) };
        let _permit = self.single_calls.acquire().await;
        match DESCRIBE.send(|| request.clone().send()).await {
            Err(failure) if failure.is(TEMPLATE_NOT_FOUND) => Ok(None),
            Err(failure) if failure.is("InvalidLaunchTemplateName.NotFoundException") => Ok(None),
            answer => Ok(answer?.launch_templates.into_iter().flatten().next()),
        }
    }

    /// Returns the AMI behind the version's SSM parameter, or `None` if the version names its AMI itself or is deleted.
    async fn parameter_image(&self, id: &str, version: u64) -> Result<Option<Resolved>> {
        let resolved = async {
            match self.image_as_written(id, version).await? {
                Some(image) if image.starts_with(BY_PARAMETER) => {
                    self.resolve(image, id, version).await.map(Some)
                }
                _ => Ok(None),
            }
        };
        match resolved.await {
            Err(failure) if failure.is(VERSION_NOT_FOUND) => Ok(None),
            resolved => Ok(resolved.or_else(|failure| refusal(failure).map(Some))?),
        }
    }

    async fn image_as_written(&self, id: &str, version: u64) -> Result<Option<String>, CallFailure> {
        let key = (id.to_owned(), version);
        let mut image = self.images.lock().get(&key).cloned();
        if image.is_none() {
            image = self.read_image(id, version, None).await?;
            self.images.lock().extend(image.clone().map(|image| (key, image)));
        }
        Ok(image)
    }

    /// Resolves a parameter to its AMI, in one call for all concurrent readers. Only this needs a permission on it.
    async fn resolve(&self, parameter: String, id: &str, version: u64) -> Result<Resolved, CallFailure> {
        let shared = {
            let mut resolving = self.resolving.lock();
            let under_way = resolving.entry(parameter).or_default();
            let shared = under_way.upgrade().unwrap_or_default();
            *under_way = Arc::downgrade(&shared);
            shared
        };
        // After an `Err`, the next group asks through its own template.
        let read = async || match self.read_image(id, version, Some(true)).await {
            Ok(image) => {
                Ok(image.filter(|it| it.starts_with("ami-")).ok_or_else(|| "it names no AMI".to_owned()))
            }
            Err(failure) if failure.is(VERSION_NOT_FOUND) || failure.is(TEMPLATE_NOT_FOUND) => Err(failure),
            Err(failure) => refusal(failure),
        };
        shared.get_or_try_init(read).await.cloned()
    }

    async fn read_image(
        &self,
        id: &str,
        version: u64,
        resolve: Option<bool>,
    ) -> Result<Option<String>, CallFailure> {
        let request = self.account.ec2().describe_launch_template_versions().launch_template_id(id);
        let request = request.versions(version.to_string()).set_resolve_alias(resolve);
        let _permit = self.single_calls.acquire().await;
        let answer = DESCRIBE_VERSIONS.send(|| request.clone().send()).await?;
        let mut versions = answer.launch_template_versions.into_iter().flatten();
        Ok(versions.next().and_then(|found| found.launch_template_data?.image_id))
    }
}

/// Turns a refusal into the reason why the AMI is unknown, since asking again would not help.
fn refusal(failure: CallFailure) -> Result<Resolved, CallFailure> {
    if failure.error.kind == ApiErrorKind::Refused { Ok(Err(failure.error.message)) } else { Err(failure) }
}

/// Describes templates through a filter, since one deleted name in `LaunchTemplateNames` would fail the whole call.
async fn named(account: &Account, names: Vec<String>) -> Result<Vec<types::LaunchTemplate>> {
    let filter = Filter::builder().name("launch-template-name").set_values(Some(names)).build();
    let request = account.ec2().describe_launch_templates().filters(filter).max_results(PAGE);
    let found = DESCRIBE.pages(
        |token| request.clone().set_next_token(token).send(),
        |page| (page.launch_templates.unwrap_or_default(), page.next_token),
    );
    Ok(found.await?)
}

fn template(found: types::LaunchTemplate) -> Result<LaunchTemplate> {
    let version = |number: Option<i64>| {
        number.and_then(|number| u64::try_from(number).ok()).ok_or_else(|| DESCRIBE.lacks("version"))
    };
    Ok(LaunchTemplate {
        id: found.launch_template_id.unwrap_or_default(),
        name: found.launch_template_name.unwrap_or_default(),
        default_version: version(found.default_version_number)?,
        latest_version: version(found.latest_version_number)?,
        ..LaunchTemplate::default()
    })
}
