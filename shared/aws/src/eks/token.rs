//! An EKS bearer token: a presigned STS request, which the cluster sends on to learn who signed it.

use std::time::Duration;

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign},
    sign::v4::SigningParams,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::HeaderValue;
use offramp_core::{SignedDuration, Timestamp, minutes};

/// EKS accepts a token for 15 minutes, whatever its URL says.
const LIFETIME: SignedDuration = minutes(15);
const MARGIN: SignedDuration = minutes(1);

#[derive(Debug)]
pub struct EksToken {
    /// The `Authorization` header, marked sensitive so that `Debug` hides it.
    pub authorization: HeaderValue,
    pub renew_at: Timestamp,
}

impl EksToken {
    /// Signs a token, without any request. The error says which step failed and holds no part of the token.
    pub fn sign(
        credentials: Credentials,
        region: &str,
        cluster: &str,
        now: Timestamp,
    ) -> Result<Self, &'static str> {
        let credentials_end = credentials.expiry().and_then(|expiry| Timestamp::try_from(expiry).ok());
        let end = credentials_end.map_or(now + LIFETIME, |end| end.min(now + LIFETIME));
        // Credentials near their end are used for half of what is left, not fetched again for each request.
        let renew_at = end - MARGIN.min(end.duration_since(now).abs() / 2);
        let token = URL_SAFE_NO_PAD.encode(presign(credentials, region, cluster, now)?);
        let mut authorization =
            HeaderValue::try_from(format!("Bearer k8s-aws-v1.{token}")).map_err(|_| "it is not a header")?;
        authorization.set_sensitive(true);
        Ok(Self { authorization, renew_at })
    }
}

fn presign(
    credentials: Credentials,
    region: &str,
    cluster: &str,
    now: Timestamp,
) -> Result<String, &'static str> {
    let domain = crate::account::domain_of(region);
    let url = format!("https://sts.{region}.{domain}/?Action=GetCallerIdentity&Version=2011-06-15");
    let mut request = http::Request::get(&url).body(()).map_err(|_| "the region is not valid")?;
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(Duration::from_secs(60));
    let identity = credentials.into();
    let params = SigningParams::builder().identity(&identity).region(region).name("sts");
    let params = params.time(now.into()).settings(settings).build().map_err(|_| "a parameter is missing")?;
    let signed =
        SignableRequest::new("GET", &url, [("x-k8s-aws-id", cluster)].into_iter(), SignableBody::empty())
            .and_then(|signable| sign(signable, &params.into()))
            .map_err(|_| "the cluster's name or the credentials are not valid")?;
    signed.into_parts().0.apply_to_request_http1x(&mut request);
    Ok(request.uri().to_string())
}

#[cfg(test)]
mod tests {
    use offramp_core::seconds;

    use super::*;

    fn now() -> Timestamp {
        "2026-01-02T03:04:05Z".parse().unwrap()
    }

    fn token(region: &str, credentials_last: Option<SignedDuration>) -> EksToken {
        let expiry = credentials_last.map(|left| (now() + left).into());
        let session = Some("made/up+session==".to_owned());
        EksToken::sign(
            Credentials::new("AKIDEXAMPLE", "made-up-secret", session, expiry, "test"),
            region,
            "demo",
            now(),
        )
        .unwrap()
    }

    fn url(token: &EksToken) -> String {
        let encoded = token.authorization.to_str().unwrap().strip_prefix("Bearer k8s-aws-v1.").unwrap();
        String::from_utf8(URL_SAFE_NO_PAD.decode(encoded).unwrap()).unwrap()
    }

    #[test]
    fn the_signature_matches_a_known_vector() {
        let url = url(&token("eu-west-1", None));
        let (address, query) = url.split_once('?').unwrap();
        assert_eq!(address, "https://sts.eu-west-1.amazonaws.com/");
        let mut parameters: Vec<_> = query.split('&').collect();
        parameters.sort_unstable();
        assert_eq!(
            parameters,
            [
                "Action=GetCallerIdentity",
                "Version=2011-06-15",
                "X-Amz-Algorithm=AWS4-HMAC-SHA256",
                "X-Amz-Credential=AKIDEXAMPLE%2F20260102%2Feu-west-1%2Fsts%2Faws4_request",
                "X-Amz-Date=20260102T030405Z",
                "X-Amz-Expires=60",
                "X-Amz-Security-Token=made%2Fup%2Bsession%3D%3D",
                "X-Amz-Signature=792fe21701c803bbcf5f25df75ef30aa8976dccdbeeff021d4be36a93d1b4211",
                "X-Amz-SignedHeaders=host%3Bx-k8s-aws-id",
            ]
        );
    }

    #[test]
    fn the_host_is_in_the_regions_partition() {
        assert!(url(&token("cn-north-1", None)).starts_with("https://sts.cn-north-1.amazonaws.com.cn/?"));
        assert!(url(&token("us-gov-west-1", None)).starts_with("https://sts.us-gov-west-1.amazonaws.com/?"));
    }

    #[test]
    fn renewal_comes_before_the_earlier_expiry() {
        let renewed_after = |left| token("eu-west-1", left).renew_at.duration_since(now());
        assert_eq!(renewed_after(None), minutes(14));
        assert_eq!(renewed_after(Some(minutes(60))), minutes(14));
        assert_eq!(renewed_after(Some(minutes(2))), minutes(1));
        assert_eq!(renewed_after(Some(seconds(20))), seconds(10));
        assert!(renewed_after(Some(seconds(-20))).is_negative());
    }

    #[test]
    fn debug_output_hides_the_token() {
        assert!(!format!("{:?}", token("eu-west-1", None)).contains("k8s-aws-v1"));
    }
}
