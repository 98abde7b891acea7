//! Launch templates, and the AMIs that their SSM parameters name.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use aws_sdk_ec2::types::{self, Filter};
use futures::{future::OptionFuture, join};
use offramp_core::account::{Group, LaunchSource, LaunchTemplate};
use offramp_engine::{ApiErrorKind, Batcher, Result};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use super::{ec2::VALUES_IN_A_FILTER, in_batches};
use crate::{
    Account,
    call::{Call, Failure},
};

const DESCRIBE: Call = Call::repeatable("ec2:DescribeLaunchTemplates");
const DESCRIBE_VERSIONS: Call = Call::repeatable("ec2:DescribeLaunchTemplateVersions");
const PAGE: i32 = 200;
/// For fewer templates, a page of the whole region's versions is not worth its size.
const MANY: usize = 10;
/// That page only saves calls, so nothing waits long for it.
const LONGEST_LIST: Duration = Duration::from_secs(2);
/// EC2 allows the account a burst of 100 calls of one kind, and then 20 a second.
const VERSIONS_AT_ONCE: usize = 4;

pub struct Templates {
    account: Arc<Account>,
    /// Groups that are read side by side share one call.
    by_name: Batcher<String, types::LaunchTemplate>,
    versions: Arc<KnownVersions>,
    version_calls: Semaphore,
}

#[derive(Default)]
struct KnownVersions {
    /// By template id and version. EC2 never changes a version, nor uses its number again.
    has_parameter: Mutex<BTreeMap<(String, u64), bool>>,
    has_listed_region: AtomicBool,
}

impl KnownVersions {
    /// Spares a new process a call for each template. What the page lacks is asked for by itself.
    async fn list_region_once(&self, account: &Account) {
        if self.has_listed_region.swap(true, Ordering::Relaxed) {
            return;
        }
        let request = account.ec2().describe_launch_template_versions();
        let request = request.versions("$Latest").versions("$Default").max_results(PAGE);
        let Ok(Ok(page)) = timeout(LONGEST_LIST, DESCRIBE_VERSIONS.send(|| request.clone().send())).await
        else {
            return;
        };
        let known = page.launch_template_versions.into_iter().flatten().filter_map(|found| {
            let key = (found.launch_template_id?, found.version_number?.try_into().ok()?);
            Some((key, names_parameter(&found.launch_template_data?.image_id?)))
        });
        self.has_parameter.lock().extend(known);
    }
}

impl Templates {
    pub fn new(account: Arc<Account>) -> Self {
        let versions = Arc::<KnownVersions>::default();
        let shared = Arc::new((account.clone(), versions.clone()));
        let by_name = Batcher::new(&shared, Duration::from_millis(2), |shared, names| async move {
            let (account, versions) = &*shared;
            let listed =
                OptionFuture::from((names.len() >= MANY).then(|| versions.list_region_once(account)));
            join!(in_batches(&names, VALUES_IN_A_FILTER, |names| named(account, names)), listed).0
        });
        Self { account, by_name, versions, version_calls: Semaphore::new(VERSIONS_AT_ONCE) }
    }

    /// A deleted template is left out.
    pub async fn of(&self, group: &Group) -> Result<Vec<LaunchTemplate>> {
        let mut templates: Vec<LaunchTemplate> = Vec::new();
        for source in group.launch_sources() {
            let LaunchSource::Template { id, name, .. } = source else { continue };
            if !templates.iter().any(|known| known.is_named_by(source)) {
                templates.extend(self.describe(id, name).await?.map(template).transpose()?);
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
            }
        }
        Ok(templates)
    }

    /// Auto Scaling may give only the id or only the name. Only a call for this one template proves it deleted.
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
        match DESCRIBE.send(|| request.clone().send()).await {
            Err(failure) if failure.is("InvalidLaunchTemplateId.NotFound") => Ok(None),
            Err(failure) if failure.is("InvalidLaunchTemplateName.NotFoundException") => Ok(None),
            answer => Ok(answer?.launch_templates.into_iter().flatten().next()),
        }
    }

    /// `None` if the version names its AMI itself. Only resolving needs a permission on the parameter.
    async fn parameter_image(&self, id: &str, version: u64) -> Result<Option<Result<String, String>>> {
        let request = self.account.ec2().describe_launch_template_versions();
        let request = request.launch_template_id(id).versions(version.to_string());
        let image = async |resolve: Option<bool>| {
            let _permit = self.version_calls.acquire().await;
            let answer = DESCRIBE_VERSIONS.send(|| request.clone().set_resolve_alias(resolve).send()).await?;
            let mut versions = answer.launch_template_versions.into_iter().flatten();
            Ok::<_, Failure>(versions.next().and_then(|found| found.launch_template_data?.image_id))
        };
        let resolved = async {
            let key = (id.to_owned(), version);
            let mut has_parameter = self.versions.has_parameter.lock().get(&key).copied();
            if has_parameter.is_none() {
                has_parameter = image(None).await?.as_deref().map(names_parameter);
                self.versions.has_parameter.lock().extend(has_parameter.map(|has| (key, has)));
            }
            if has_parameter == Some(true) { image(Some(true)).await.map(Some) } else { Ok(None) }
        };
        match resolved.await {
            Ok(resolved) => Ok(resolved.map(|image| {
                image.filter(|image| image.starts_with("ami-")).ok_or_else(|| "it names no AMI".to_owned())
            })),
            Err(failure) if failure.is("InvalidLaunchTemplateId.VersionNotFound") => Ok(None),
            Err(failure) if failure.error.kind == ApiErrorKind::Refused => {
                Ok(Some(Err(failure.error.message)))
            }
            Err(failure) => Err(failure.into()),
        }
    }
}

fn names_parameter(image: &str) -> bool {
    image.starts_with("resolve:ssm:")
}

/// By filter: one deleted template in `LaunchTemplateNames` would fail the whole call.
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
        parameter_images: BTreeMap::new(),
    })
}
