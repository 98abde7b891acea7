//! The API server's token webhook. It accepts what EKS would, and works out the signature without the AWS
//! libraries, so that it is a second opinion on the functions' tokens.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{digest, hmac};
use axum::{Json, Router, routing::post, serve::Listener};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::certificates::Certificates;
use crate::identity::{CLUSTER, Principal, REGION};

const LIFETIME: SignedDuration = SignedDuration::from_mins(15);
const PARAMETERS: [&str; 9] = [
    "Action",
    "Version",
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
    "X-Amz-SignedHeaders",
];

/// It has a thread of its own, since a control plane outlives the runtime of any one test.
pub struct Authenticator {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Authenticator {
    pub fn start(certificates: &Certificates) -> Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let tls = tls.with_no_client_auth().with_single_cert(
            vec![CertificateDer::from_pem_slice(certificates.certificate.as_bytes())?],
            PrivateKeyDer::from_pem_slice(certificates.key.as_bytes())?,
        )?;
        let socket = std::net::TcpListener::bind("127.0.0.1:0")?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?;
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || -> io::Result<()> {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                let listener = Tls(TcpListener::from_std(socket)?, Arc::new(tls).into());
                tokio::select! {
                    result = axum::serve(listener, Router::new().route("/", post(review))) => result,
                    _ = stopped => Ok(()),
                }
            })
        });
        Ok(Self { address, _stop: stop })
    }
}

struct Tls(TcpListener, TlsAcceptor);

impl Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            let (stream, address) = Listener::accept(&mut self.0).await;
            let _ = stream.set_nodelay(true);
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.0.local_addr()
    }
}

async fn review(Json(request): Json<Value>) -> Json<Value> {
    let token = request["spec"]["token"].as_str().unwrap_or_default();
    let secret_of = |key: &str| Principal::with_access_key(key).map(Principal::secret_key);
    let user = verify(token, CLUSTER, Timestamp::now(), secret_of).and_then(|key| {
        let principal = Principal::with_access_key(&key).context("unknown key")?;
        let group = principal.kubernetes_group().context("no access entry")?;
        Ok(json!({"username": principal.name(), "groups": [group]}))
    });
    let status = match user {
        Ok(user) => json!({"authenticated": true, "user": user}),
        Err(error) => json!({"authenticated": false, "error": error.to_string()}),
    };
    Json(json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "status": status}))
}

/// Returns the access key that signed the token.
fn verify(
    token: &str,
    cluster: &str,
    now: Timestamp,
    secret_of: impl Fn(&str) -> Option<String>,
) -> Result<String> {
    ensure!(token.len() <= 4096, "too long");
    let encoded = token.strip_prefix("k8s-aws-v1.").context("not an EKS token")?;
    let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded)?)?;
    let host = format!("sts.{REGION}.amazonaws.com");
    let query = url.strip_prefix(&format!("https://{host}/?")).context("not this region's STS endpoint")?;

    let mut parameters = BTreeMap::new();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        ensure!(PARAMETERS.contains(&&*name), "the parameter {name} is not allowed");
        ensure!(parameters.insert(name, value).is_none(), "a parameter comes twice");
    }
    let signature = parameters.remove("X-Amz-Signature").context("no signature")?;
    let get = |name: &str| parameters.get(name).with_context(|| format!("{name} is missing"));
    ensure!(get("Action")? == "GetCallerIdentity" && get("Version")? == "2011-06-15", "wrong action");
    ensure!(get("X-Amz-SignedHeaders")? == "host;x-k8s-aws-id", "wrong signed headers");
    ensure!(get("X-Amz-Expires")?.parse::<u32>()? <= 900, "X-Amz-Expires is above 900");

    let date = get("X-Amz-Date")?;
    let signed_at = DateTime::strptime("%Y%m%dT%H%M%SZ", &**date)?.to_zoned(TimeZone::UTC)?.timestamp();
    ensure!(now.duration_since(signed_at).abs() <= LIFETIME, "expired");
    let (key, scope) = get("X-Amz-Credential")?.split_once('/').context("no scope")?;
    ensure!(scope == format!("{}/{REGION}/sts/aws4_request", signed_at.strftime("%Y%m%d")), "wrong scope");

    let pairs: Vec<_> = parameters.iter().map(|(name, value)| format!("{name}={}", escape(value))).collect();
    let request = format!(
        "GET\n/\n{}\nhost:{host}\nx-k8s-aws-id:{cluster}\n\nhost;x-k8s-aws-id\n{}",
        pairs.join("&"),
        sha256("")
    );
    let signed = format!("{}\n{date}\n{scope}\n{}", get("X-Amz-Algorithm")?, sha256(&request));
    let secret = format!("AWS4{}", secret_of(key).context("unknown key")?).into_bytes();
    let expected = scope.split('/').chain([&*signed]).fold(secret, |key, text| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    });
    ensure!(hex::encode(expected) == signature, "the signature does not match");
    Ok(key.to_owned())
}

fn sha256(text: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, text.as_bytes()))
}

fn escape(text: &str) -> String {
    let escaped = |byte: u8| match byte {
        b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b'~' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its signature agrees with botocore's.
    const URL: &str = "https://sts.eu-west-1.amazonaws.com/?Action=GetCallerIdentity&Version=2011-06-15\
        &X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=AKIDEXAMPLE%2F20260102%2Feu-west-1%2Fsts%2Faws4_request\
        &X-Amz-Date=20260102T030405Z&X-Amz-Expires=60&X-Amz-SignedHeaders=host%3Bx-k8s-aws-id\
        &X-Amz-Security-Token=made%2Fup%2Bsession%3D%3D\
        &X-Amz-Signature=792fe21701c803bbcf5f25df75ef30aa8976dccdbeeff021d4be36a93d1b4211";

    fn verdict(url: &str, cluster: &str, time: &str) -> String {
        let token = format!("k8s-aws-v1.{}", BASE64_URL_SAFE_NO_PAD.encode(url));
        let now = format!("2026-01-02T{time}Z").parse().unwrap();
        verify(&token, cluster, now, |_| Some("made-up-secret".into())).unwrap_or_else(|e| e.to_string())
    }

    #[test]
    fn a_token_holds_for_its_own_cluster_for_fifteen_minutes() {
        assert_eq!(verdict(URL, "demo", "03:19:00"), "AKIDEXAMPLE");
        assert_eq!(verdict(URL, "demo", "03:20:00"), "expired");
        assert_eq!(verdict(URL, "other", "03:05:00"), "the signature does not match");
    }

    #[test]
    fn a_changed_token_is_refused() {
        for (url, reason) in [
            (URL.replace("Expires=60", "Expires=61"), "the signature does not match"),
            (URL.replace("https", "http"), "not this region's STS endpoint"),
            (format!("{URL}&Extra=1"), "the parameter Extra is not allowed"),
            (format!("{URL}&Version=2011-06-15"), "a parameter comes twice"),
        ] {
            assert_eq!(verdict(&url, "demo", "03:05:00"), reason);
        }
    }
}
