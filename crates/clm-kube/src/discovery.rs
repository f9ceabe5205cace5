//! Finds where a kind is served.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use clm_engine::lock;
use clm_engine::ports::{Error, Result};
use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIGroupList, APIResource, APIResourceList};
use kube::core::Request;

use crate::session::{Session, escape};

const READS_AT_ONCE: usize = 16;

/// Resources by API version. What is not in it is asked for again, since a definition may have come since.
#[derive(Default)]
pub struct Catalogue {
    resources: Mutex<BTreeMap<String, Arc<[APIResource]>>>,
    /// Once it has been asked for, all that is served.
    everything: tokio::sync::OnceCell<BTreeSet<String>>,
}

#[derive(Debug, Clone)]
pub struct Resource {
    pub api_version: String,
    pub kind: String,
    plural: String,
    pub namespaced: bool,
}

fn prefix(api_version: &str) -> String {
    match api_version.split_once('/') {
        Some((group, version)) => format!("/apis/{}/{}", escape(group), escape(version)),
        None => format!("/api/{}", escape(api_version)),
    }
}

impl Resource {
    /// Its objects in a namespace, or else in the whole cluster.
    pub fn collection(&self, namespace: Option<&str>) -> Request {
        let within = match namespace {
            Some(namespace) if self.namespaced => format!("/namespaces/{}", escape(namespace)),
            _ => String::new(),
        };
        Request::new(format!("{}{within}/{}", prefix(&self.api_version), self.plural))
    }

    /// The collection that an object is in, whose manifest may name no namespace.
    pub fn home(&self, namespace: Option<&str>) -> Request {
        self.collection(namespace.or(Some("default")))
    }
}

impl Session {
    async fn search(
        &self,
        api_version: &str,
        fresh: bool,
        test: impl Fn(&APIResource) -> bool,
    ) -> Result<Option<Resource>> {
        let pick = |all: &[APIResource]| {
            let found = all.iter().find(|resource| !resource.name.contains('/') && test(resource))?;
            Some(Resource {
                api_version: api_version.to_owned(),
                kind: found.kind.clone(),
                plural: found.name.clone(),
                namespaced: found.namespaced,
            })
        };
        let known = lock(&self.catalogue().resources).get(api_version).map(|all| pick(all));
        if let Some(answer) = known.filter(|found| found.is_some() || !fresh) {
            return Ok(answer);
        }
        let list: APIResourceList = self.get(&prefix(api_version)).await?.found()?.unwrap_or_default();
        let found = pick(&list.resources);
        lock(&self.catalogue().resources).insert(api_version.to_owned(), list.resources.into());
        Ok(found)
    }

    pub(crate) async fn resource(&self, api_version: &str, kind: &str) -> Result<Option<Resource>> {
        self.search(api_version, true, |resource| resource.kind == kind).await
    }

    pub(crate) async fn required(&self, api_version: &str, kind: &str) -> Result<Resource> {
        self.resource(api_version, kind)
            .await?
            .ok_or_else(|| Error::permanent(format!("the cluster does not serve {kind} in {api_version}")))
    }

    pub(crate) async fn versions(&self, group: &str) -> Result<Vec<String>> {
        if group.is_empty() {
            return Ok(vec!["v1".to_owned()]);
        }
        let group: APIGroup = self.get(&format!("/apis/{}", escape(group))).await?.found()?.unwrap_or_default();
        Ok(group.versions.into_iter().map(|version| version.version).collect())
    }

    /// Those of every group, the core group first.
    async fn all_api_versions(&self) -> Result<Vec<String>> {
        let groups: APIGroupList = self.get("/apis").await?.json()?;
        let versions = groups.groups.into_iter().flat_map(|group| group.versions).map(|version| version.group_version);
        Ok(["v1".to_owned()].into_iter().chain(versions).collect())
    }

    /// Each API version, and each with each of its kinds. An add-on's API that is down has no kinds.
    pub(crate) async fn discover_all(&self) -> Result<BTreeSet<String>> {
        let discover = || async {
            let versions = self.all_api_versions().await?;
            let reads: Vec<_> = versions.iter().map(|version| self.resource(version, "")).collect();
            let results: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).collect().await;
            let mut served = BTreeSet::new();
            for (version, result) in versions.into_iter().zip(results) {
                if !version.contains('.') {
                    result?;
                }
                let resources = lock(&self.catalogue().resources).get(&version).cloned().unwrap_or_default();
                served.extend(resources.iter().map(|resource| format!("{version}/{}", resource.kind)));
                served.insert(version);
            }
            Ok(served)
        };
        self.catalogue().everything.get_or_try_init(discover).await.cloned()
    }

    /// `deployment`, `Deployments.apps` or `deployments.v1.apps`. The core group comes first, as it does for kubectl.
    pub(crate) async fn resource_named(&self, name: &str) -> Result<Option<Resource>> {
        let name = name.to_lowercase();
        let (word, qualifier) = name.split_once('.').unwrap_or((&name, ""));
        let fits = |api_version: &String| {
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            qualifier.is_empty()
                || qualifier == group
                || qualifier == format!("{version}.{group}")
                || group.is_empty() && qualifier == version
        };
        let candidates: Vec<String> = self.all_api_versions().await?.into_iter().filter(fits).collect();
        let is_it = |resource: &APIResource| {
            resource.name == word || resource.singular_name == word || resource.kind.eq_ignore_ascii_case(word)
        };
        for fresh in [false, true] {
            for api_version in &candidates {
                match self.search(api_version, fresh, is_it).await {
                    // An add-on's API that is down must not hide the kinds of all the others.
                    Err(error) if qualifier.is_empty() && api_version.contains('.') => {
                        tracing::debug!("{api_version}: {error}")
                    }
                    Ok(None) => {}
                    answer => return answer,
                }
            }
        }
        Ok(None)
    }
}
