//! The way into an EKS control plane: its address, and the tokens that it accepts.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use clm_core::secret::Secret;
use clm_engine::ports::{Access, Error, Kind, ManagedControlPlane, Result, Tokens};
use tokio::sync::Mutex;

use crate::account::{Account, partition};

/// What EKS allows, whatever the signature says.
const LIFETIME: Duration = Duration::from_secs(15 * 60);
const MARGIN: Duration = Duration::from_secs(60);

/// `None` also while it is being created, and has no address yet.
pub async fn describe(account: &Account, name: &str) -> Result<Option<ManagedControlPlane>> {
    let answer = super::found(account.clients.eks.describe_cluster().name(name).send().await)?;
    let found = answer.and_then(|answer| answer.cluster);
    let Some((cluster, server)) = found.as_ref().and_then(|cluster| Some((cluster, cluster.endpoint()?))) else {
        return Ok(None);
    };
    let authority = cluster.certificate_authority().and_then(|authority| authority.data()).unwrap_or_default();
    let network = cluster.kubernetes_network_config();
    let items = [
        ("eks_endpoint", Some(server)),
        ("eks_certificate_authority_data", Some(authority)),
        ("eks_oidc_issuer_url", cluster.identity().and_then(|identity| identity.oidc()?.issuer())),
        ("service_cidr", network.and_then(|network| network.service_ipv6_cidr().or(network.service_ipv4_cidr()))),
    ];
    let credentials = account.reading.credentials_provider().ok_or(Error::permanent("there are no AWS credentials"))?;
    let tokens = Arc::new(Signer {
        cluster: name.to_owned(),
        region: account.region.clone(),
        credentials,
        last: Mutex::default(),
    });
    let authority = BASE64_STANDARD
        .decode(authority)
        .map_err(|_| Error::permanent("its certificate authority is not in base64"))?;
    let items = items.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))).collect();
    Ok(Some(ManagedControlPlane { access: Access { server: server.to_owned(), authority, tokens }, items }))
}

struct Signer {
    cluster: String,
    region: String,
    credentials: SharedCredentialsProvider,
    last: Mutex<Option<CachedToken>>,
}

struct CachedToken {
    token: Secret,
    /// The end of its own life or of its credentials', whichever comes first.
    end: SystemTime,
}

impl Signer {
    async fn token_at(&self, now: SystemTime, refused: bool) -> Result<Secret> {
        let mut last = self.last.lock().await;
        if let Some(cached) = last.as_ref()
            && !refused
            && now + MARGIN < cached.end
        {
            return Ok(cached.token.clone());
        }
        let credentials =
            self.credentials.provide_credentials().await.map_err(|error| Error::chain(Kind::Transient, &error))?;
        let end = credentials.expiry().map_or(now + LIFETIME, |expiry| expiry.min(now + LIFETIME));
        let identity = credentials.into();
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(Duration::from_secs(60));
        let parameters = v4::SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("sts")
            .time(now)
            .settings(settings);
        let url = format!(
            "https://sts.{}.{}/?Action=GetCallerIdentity&Version=2011-06-15",
            self.region,
            partition(&self.region).domain
        );
        let headers = [("x-k8s-aws-id", self.cluster.as_str())];
        let request = SignableRequest::new("GET", &url, headers.into_iter(), SignableBody::Bytes(&[]))
            .map_err(Error::permanent)?;
        let (signed, _) = sign(request, &parameters.build().map_err(Error::permanent)?.into())
            .map_err(Error::permanent)?
            .into_parts();
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(signed.params()).finish();
        let token = Secret::from(format!("k8s-aws-v1.{}", BASE64_URL_SAFE_NO_PAD.encode(format!("{url}&{query}"))));
        Ok(last.insert(CachedToken { token, end }).token.clone())
    }
}

#[async_trait]
impl Tokens for Signer {
    async fn token(&self, refused: bool) -> Result<Secret> {
        self.token_at(SystemTime::now(), refused).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};

    use aws_credential_types::Credentials;
    use aws_credential_types::credential_fn::provide_credentials_fn;

    use super::*;

    /// The provider hands out the same credentials until their hour is nearly over, as a cache does.
    #[tokio::test]
    async fn a_token_is_good_throughout_two_hours_with_credentials_of_one() {
        let at = |minute: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + minute * 60);
        let minute = Arc::new(AtomicU64::new(0));
        let clock = minute.clone();
        let credentials = SharedCredentialsProvider::new(provide_credentials_fn(move || {
            let end = ((clock.load(Ordering::Relaxed) + 1) / 60 + 1) * 60;
            async move {
                Ok(Credentials::new(format!("until{end}"), "dummy", Some("session".into()), Some(at(end)), "test"))
            }
        }));
        let signer = Signer { cluster: "blue".into(), region: "eu-west-1".into(), credentials, last: Mutex::default() };
        let mut distinct = std::collections::BTreeSet::new();
        for now in 0..120 {
            minute.store(now, Ordering::Relaxed);
            let token = signer.token_at(at(now), false).await.unwrap();
            let url = String::from_utf8(
                BASE64_URL_SAFE_NO_PAD.decode(token.expose().strip_prefix("k8s-aws-v1.").unwrap()).unwrap(),
            )
            .unwrap();
            let field =
                |name| form_urlencoded::parse(url.as_bytes()).find(|(key, _)| key == name).unwrap().1.into_owned();
            let signed: SystemTime = field("X-Amz-Date").parse::<jiff::Timestamp>().unwrap().into();
            let credentials_end: u64 = field("X-Amz-Credential")[5..].split('/').next().unwrap().parse().unwrap();
            assert!(at(now) < signed + LIFETIME && now < credentials_end, "minute {now}");
            assert_eq!(field("X-Amz-SignedHeaders"), "host;x-k8s-aws-id");
            distinct.insert(url);
        }
        assert!(distinct.len() <= 12, "{} tokens were signed", distinct.len());
    }
}
