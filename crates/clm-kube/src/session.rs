//! Requests to one API server: credentials that change, timeouts, and what kind of error an answer is.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::secret::Secret;
use clm_engine::lock;
use clm_engine::ports::{Code, Error, Event, Kind, Result, Tokens, Watch};
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{HeaderValue, USER_AGENT};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::{GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::{Request, Status, request};
use kube::runtime::watcher;
use kube::{Api, Client, Config};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::attachments::Attachments;
use crate::bounds::{Overflow, for_watching, read_body, too_large};
use crate::discovery::Catalogue;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// The server ends a watch after this many seconds, so a connection that is silent for longer is dead.
const WATCH_SECONDS: u32 = 120;
const PAGE_SIZE: u32 = 500;

type Built = std::result::Result<http::Request<Vec<u8>>, request::Error>;

/// The objects of a kind in the whole cluster.
pub fn all<K: kube::Resource<DynamicType = ()>>() -> Request {
    Request::new(K::url_path(&(), None))
}

pub fn within<K: kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>>(namespace: &str) -> Request {
    Request::new(K::url_path(&(), Some(&escape(namespace))))
}

/// An empty selector selects everything.
pub fn labelled(selector: &str) -> ListParams {
    if selector.is_empty() { ListParams::default() } else { ListParams::default().labels(selector) }
}

#[derive(Clone, PartialEq)]
pub enum Credential {
    Token(Secret),
    /// In base64, as a kubeconfig has them.
    Certificate {
        chain: String,
        key: Secret,
    },
}

#[async_trait]
pub trait Credentials: Send + Sync {
    async fn current(&self, refused: bool) -> Result<Credential>;
}

#[async_trait]
impl Credentials for Arc<dyn Tokens> {
    async fn current(&self, refused: bool) -> Result<Credential> {
        self.token(refused).await.map(Credential::Token)
    }
}

#[derive(Clone)]
pub struct Session {
    inner: Arc<Inner>,
}

struct Inner {
    config: Config,
    credentials: Option<Box<dyn Credentials>>,
    client: Mutex<Option<CachedClient>>,
    catalogue: Catalogue,
    attachments: Attachments,
}

struct CachedClient {
    credential: Option<Credential>,
    client: Client,
}

pub struct Reply {
    code: u16,
    pub warnings: Vec<String>,
    body: Vec<u8>,
}

impl Reply {
    pub fn code(&self) -> u16 {
        self.code
    }

    /// What the server says of a request that failed.
    pub fn status(&self) -> Status {
        let text = || {
            String::from_utf8_lossy(&self.body)
                .lines()
                .filter(|line| !line.starts_with("[+]"))
                .take(3)
                .collect::<Vec<_>>()
                .join(" ")
        };
        let status = serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| Status { message: format!("HTTP {} {:.200}", self.code, text()), ..Status::default() });
        Status { code: self.code, ..status }
    }

    pub fn ok(&self) -> Result<()> {
        if self.code < 300 { Ok(()) } else { Err(refusal(&self.status())) }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        self.ok()?;
        serde_json::from_slice(&self.body).map_err(|error| {
            Error::transient(format!("the API server's answer cannot be read, at line {}", error.line()))
        })
    }

    pub fn text(&self) -> Result<String> {
        self.ok().map(|()| String::from_utf8_lossy(&self.body).into_owned())
    }

    pub fn found<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        if self.code == 404 { Ok(None) } else { self.json().map(Some) }
    }
}

fn refusal(status: &Status) -> Error {
    let kind = match status.code {
        409 => Kind::Conflict,
        408 | 410 | 429 | 503 => Kind::Transient,
        500.. => Kind::Unknown,
        _ => Kind::Permanent,
    };
    match status.code {
        401 => Error::new(kind, "the API server does not accept the credentials"),
        403 => Error { code: Code::Forbidden, ..Error::new(kind, &status.message) },
        _ => Error::new(kind, &status.message),
    }
}

fn failure(error: &kube::Error) -> Error {
    let unreachable = Error::chain(Kind::Unknown, error);
    match error {
        kube::Error::Api(status) => refusal(status),
        _ if unreachable.message.contains(&Overflow.to_string()) => Error::permanent(Overflow),
        _ if unreachable.message.contains("invalid peer certificate") => Error { kind: Kind::Permanent, ..unreachable },
        _ => unreachable,
    }
}

/// One segment of a path.
pub fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

impl Session {
    pub(crate) fn new(mut config: Config, credentials: Option<Box<dyn Credentials>>) -> Self {
        config.connect_timeout = Some(Duration::from_secs(10));
        config.read_timeout = Some(Duration::from_secs(u64::from(WATCH_SECONDS) + 15));
        let inner = Inner {
            config,
            credentials,
            client: Mutex::default(),
            catalogue: Catalogue::default(),
            attachments: Attachments::default(),
        };
        Self { inner: Arc::new(inner) }
    }

    pub fn server(&self) -> String {
        self.inner.config.cluster_url.to_string()
    }

    pub(crate) async fn may(&self, attributes: serde_json::Value) -> Result<bool> {
        let review = serde_json::json!({"spec": {"resourceAttributes": attributes}});
        let answer = self.create(&all::<SelfSubjectAccessReview>(), &review).await?;
        Ok(answer.json::<serde_json::Value>()?["status"]["allowed"] == true)
    }

    pub fn default_namespace(&self) -> &str {
        &self.inner.config.default_namespace
    }

    pub(crate) fn catalogue(&self) -> &Catalogue {
        &self.inner.catalogue
    }

    pub(crate) fn attachments(&self) -> &Attachments {
        &self.inner.attachments
    }

    async fn credential(&self, refused: bool) -> Result<Option<Credential>> {
        match &self.inner.credentials {
            Some(credentials) => credentials.current(refused).await.map(Some),
            None => Ok(None),
        }
    }

    fn config_with(&self, credential: Option<Credential>) -> Config {
        let mut config = self.inner.config.clone();
        match credential {
            Some(Credential::Token(token)) => config.auth_info.token = Some(token.expose().into()),
            Some(Credential::Certificate { chain, key }) => {
                config.auth_info.client_certificate_data = Some(chain);
                config.auth_info.client_key_data = Some(key.expose().into());
            }
            None => {}
        }
        config
    }

    /// A kubeconfig of one context, with which another program has the same way in.
    pub(crate) async fn export(&self) -> Result<Secret> {
        let config = self.config_with(self.credential(false).await?);
        let as_pem = |der: &Vec<u8>| pem::encode(&pem::Pem::new("CERTIFICATE", der.clone()));
        let authority = if config.accept_invalid_certs { None } else { config.root_cert.as_ref() };
        let cluster = serde_json::json!({
            "server": config.cluster_url.to_string().trim_end_matches('/'),
            "certificate-authority-data": authority.map(|all| BASE64_STANDARD.encode(String::from_iter(all.iter().map(as_pem)))),
            "insecure-skip-tls-verify": config.accept_invalid_certs,
            "tls-server-name": config.tls_server_name,
            "proxy-url": config.proxy_url.as_ref().map(ToString::to_string),
        });
        let kubeconfig = serde_json::json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "it",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": config.auth_info}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        });
        Ok(kubeconfig.to_string().into())
    }

    /// `refused` builds a new one, which also reads token files again.
    async fn client(&self, refused: bool) -> Result<Client> {
        let credential = self.credential(refused).await?;
        let mut cached = lock(&self.inner.client);
        if let Some(cached) = cached.as_ref()
            && cached.credential == credential
            && !refused
        {
            return Ok(cached.client.clone());
        }
        let client = crate::transport::client(&self.config_with(credential.clone()))?;
        Ok(cached.insert(CachedClient { credential, client }).client.clone())
    }

    /// Sends a request that `kube` has built. A 401 is tried once more, with fresh credentials.
    pub(crate) async fn send(&self, built: Built) -> Result<Reply> {
        let mut request = built.map_err(Error::permanent)?;
        let agent = HeaderValue::from_static(concat!("clm/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(USER_AGENT, agent);
        let attempt = async |refused| {
            let client = self.client(refused).await?;
            let request = request.clone().map(kube::client::Body::from);
            let exchange = async {
                let (head, body) = client.send(request).await?.into_parts();
                let warnings =
                    head.headers.get_all("warning").iter().filter_map(|header| header.to_str().ok()?.split_once('"'));
                let warnings = warnings.map(|(_, text)| text.trim_end_matches('"').replace("\\\"", "\"")).collect();
                let code = head.status.as_u16();
                read_body(body).await.map(|body| body.map(|body| Reply { code, warnings, body }))
            };
            let late = |_| {
                Error::new(
                    Kind::Unknown,
                    format!("{} did not answer in time, which is {REQUEST_TIMEOUT:?}", self.server()),
                )
            };
            let reply = tokio::time::timeout(REQUEST_TIMEOUT, exchange)
                .await
                .map_err(late)?
                .map_err(|error| failure(&error).during(self.server()))?;
            reply.ok_or_else(|| Error::permanent(too_large()).during(self.server()))
        };
        match attempt(false).await? {
            reply if reply.code == 401 => attempt(true).await,
            reply => Ok(reply),
        }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Reply> {
        self.send(http::Request::get(path).body(Vec::new()).map_err(request::Error::BuildRequest)).await
    }

    /// An object of a collection, or `None` if there is none of that name.
    pub(crate) async fn lookup<T: DeserializeOwned>(&self, collection: &Request, name: &str) -> Result<Option<T>> {
        self.send(collection.get(name, &GetParams::default())).await?.found()
    }

    pub(crate) async fn create(&self, collection: &Request, object: &Value) -> Result<Reply> {
        self.send(collection.create(&PostParams::default(), object.to_string().into_bytes())).await
    }

    /// Replaces the object if it has a resource version, and else creates it.
    pub(crate) async fn store(&self, collection: &Request, name: &str, object: &Value) -> Result<Reply> {
        if object["metadata"]["resourceVersion"].is_null() {
            return self.create(collection, object).await;
        }
        self.send(collection.replace(name, &PostParams::default(), object.to_string().into_bytes())).await
    }

    /// A JSON merge patch.
    pub(crate) async fn merge(&self, collection: &Request, name: &str, patch: &Value) -> Result<Reply> {
        self.send(collection.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await
    }

    /// A whole list.
    pub(crate) async fn pages<T: DeserializeOwned>(&self, collection: &Request, which: ListParams) -> Result<Vec<T>> {
        self.pages_as(collection, which, |item| item).await
    }

    /// Each page is converted as it arrives, so that only what is needed of a long list is kept.
    pub(crate) async fn pages_as<T: DeserializeOwned, U>(
        &self,
        collection: &Request,
        which: ListParams,
        convert: fn(T) -> U,
    ) -> Result<Vec<U>> {
        #[derive(serde::Deserialize)]
        struct Page<T> {
            metadata: kube::core::ListMeta,
            items: Option<Vec<T>>,
        }
        let mut which = which.limit(PAGE_SIZE);
        let mut items = Vec::new();
        loop {
            let page: Page<T> = self.send(collection.list(&which)).await?.json()?;
            items.extend(page.items.into_iter().flatten().map(convert));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => which = which.continue_token(&token),
                None => return Ok(items),
            }
        }
    }

    /// A watch that the server closes is resumed where it was. After an error, the caller starts a new one.
    pub(crate) fn watch<K, T>(
        &self,
        api: impl FnOnce(Client) -> Api<K> + Send + 'static,
        fields: Option<String>,
        convert: fn(K) -> T,
    ) -> Watch<T>
    where
        K: kube::Resource + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
        T: Send + 'static,
    {
        let session = self.clone();
        let config = watcher::Config { field_selector: fields, ..watcher::Config::default().timeout(WATCH_SECONDS) };
        let open = async move {
            let api = api(for_watching(session.client(false).await?));
            let mut listed = Vec::new();
            let events = watcher(api, config)
                .or_else(move |error| watch_failure(session.clone(), error))
                .try_filter_map(move |event| {
                    std::future::ready(Ok(match event {
                        watcher::Event::Init => {
                            listed.clear();
                            None
                        }
                        watcher::Event::InitApply(object) => {
                            listed.push(convert(object));
                            None
                        }
                        watcher::Event::InitDone => Some(Event::Reset(std::mem::take(&mut listed))),
                        watcher::Event::Apply(object) => Some(Event::Upsert(convert(object))),
                        watcher::Event::Delete(object) => Some(Event::Remove(convert(object))),
                    }))
                });
            Ok::<_, Error>(events)
        };
        stream::once(open).try_flatten().boxed()
    }
}

async fn watch_failure<T>(session: Session, error: watcher::Error) -> Result<T> {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match &error {
        InitialListFailed(kube::Error::Api(status)) | WatchStartFailed(kube::Error::Api(status))
            if status.code == 401 =>
        {
            session.client(true).await?;
            Err(Error { kind: Kind::Transient, ..refusal(status) })
        }
        InitialListFailed(cause) | WatchStartFailed(cause) | WatchFailed(cause) => {
            Err(failure(cause).during(session.server()))
        }
        _ => Err(Error::transient(error)),
    }
}
