//! Signs a person in as the AWS CLI would, or says what to do instead.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_config::{Region, profile::ProfileFileCredentialsProvider, provider_config::ProviderConfig};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider, future},
};
use offramp_engine::{ApiError, ApiErrorKind, Result};

use crate::{Account, call::causes};

/// The time limit for signing in. A `credential_process` may ask for a password or open a browser.
const SIGN_IN_LIMIT: Duration = Duration::from_secs(300);
const RENEW_BEFORE: Duration = Duration::from_secs(60);
/// Settings of a profile that the SDK does not follow here.
const UNSUPPORTED: [&str; 2] = ["mfa_serial", "login_session"];

#[derive(Debug)]
pub enum SignInError {
    NoRegion(ApiError),
    NoCredentials { cause: String, fix: String },
}

impl From<SignInError> for ApiError {
    fn from(error: SignInError) -> Self {
        match error {
            SignInError::NoRegion(error) => error,
            SignInError::NoCredentials { cause, fix } => {
                Self::cloud(ApiErrorKind::Refused, format!("{cause}. Fix: {fix}"))
            }
        }
    }
}

impl Account {
    /// Signs in and fetches the credentials at once, because a call's own time limit would cut a slow source off.
    pub async fn sign_in(region: Option<String>, profile: Option<String>) -> Result<Arc<Self>, SignInError> {
        let mut loader = aws_config::from_env();
        if let Some(region) = region {
            loader = loader.region(Region::new(region));
        }
        if let Some(profile) = &profile {
            loader = loader.profile_name(profile);
        }
        let config = loader.load().await;
        // Without a region, no role could be assumed either.
        Self::new(&config).map_err(SignInError::NoRegion)?;
        // As in the AWS CLI, a profile that is asked for by name beats keys in the environment.
        let named = profile.as_ref().map(|profile| {
            let settings = ProviderConfig::default().with_region(config.region().cloned());
            let provider =
                ProfileFileCredentialsProvider::builder().configure(&settings).profile_name(profile);
            SharedCredentialsProvider::new(provider.build())
        });
        let fetched = async {
            let source =
                named.or(config.credentials_provider()).ok_or("there is no source of credentials")?;
            let first = tokio::time::timeout(SIGN_IN_LIMIT, source.provide_credentials()).await;
            let first =
                first.map_err(|_| "they did not come within 5 minutes")?.map_err(|error| causes(&error))?;
            Ok::<_, String>(Fetched { first, source })
        };
        match fetched.await {
            Ok(fetched) => Self::new(
                &config.to_builder().credentials_provider(SharedCredentialsProvider::new(fetched)).build(),
            )
            .map_err(SignInError::NoRegion),
            Err(why) => Err(explained(&why, profile).await),
        }
    }
}

async fn explained(why: &str, profile: Option<String>) -> SignInError {
    let (files, variables) = Default::default();
    let profiles =
        aws_config::profile::load(&files, &variables, &Default::default(), profile.map(Into::into))
            .await
            .ok();
    let unsupported = profiles.as_ref().and_then(|profiles| {
        let selected = profiles.selected_profile();
        let chain = std::iter::successors(profiles.get_profile(selected), |it| {
            profiles.get_profile(it.get("source_profile")?)
        });
        // A profile may be its own source.
        let setting = chain
            .take(16)
            .find_map(|it| UNSUPPORTED.into_iter().find(|setting| it.get(setting).is_some()))?;
        Some((selected, setting))
    });
    let (cause, fix) = match unsupported {
        Some((profile, setting)) => (
            format!("the profile {profile} signs in through {setting}, which only the AWS CLI can do"),
            format!(
                "run `eval \"$(aws configure export-credentials --profile {profile} --format env)\"`, and leave out \
                 --profile"
            ),
        ),
        None => (
            format!("no AWS credentials: {why}"),
            "sign in so that `aws sts get-caller-identity` works".into(),
        ),
    };
    SignInError::NoCredentials { cause, fix }
}

/// The credentials that were fetched first, for as long as they last.
#[derive(Debug)]
struct Fetched {
    first: Credentials,
    source: SharedCredentialsProvider,
}

impl ProvideCredentials for Fetched {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        match self.first.expiry() {
            Some(at) if at < SystemTime::now() + RENEW_BEFORE => self.source.provide_credentials(),
            _ => future::ProvideCredentials::ready(Ok(self.first.clone())),
        }
    }
}
