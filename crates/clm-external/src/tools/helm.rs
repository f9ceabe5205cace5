//! Runs `helm template`. Clusters share a rendering only if it is the same each time and looks into none of them.

use std::io::Read;
use std::sync::{Arc, LazyLock};

use clm_engine::ports::{self, ChartInput, ChartOutput, Error, Result};
use clm_render::FileSet;
use clm_render::addons::{Chart, digest};
use regex::bytes::Regex;

use super::{MEMORY, Programs, command, scratch, write_files};

/// Helm's own limit for a chart, unpacked.
const MOST_UNPACKED: u64 = 100 << 20;
const MOST_NESTING: usize = 8;

/// The function, and not the word in a comment.
static LOOKUP: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r#"(?-u)\blookup\s+[\\"`($.]"#).ok());
static CAPABILITIES: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("Capabilities|kubeVersion").ok());

/// What a chart, or a template in its values, may ask of its cluster.
#[derive(Clone, Copy, Default)]
pub struct ChartUses {
    lookup: bool,
    capabilities: bool,
}

impl ChartUses {
    fn scan_text(&mut self, text: &[u8]) {
        let has = |pattern: &Option<Regex>| pattern.as_ref().is_none_or(|pattern| pattern.is_match(text));
        self.lookup |= has(&LOOKUP);
        self.capabilities |= has(&CAPABILITIES);
    }

    /// `budget` is how many more bytes may be unpacked.
    fn scan(&mut self, path: &str, bytes: &[u8], depth: usize, budget: &mut u64) -> std::io::Result<()> {
        if path.ends_with(".md") || path.contains("/crds/") && !path.contains("/templates/") {
            return Ok(());
        }
        if !path.ends_with(".tgz") {
            self.scan_text(bytes);
            return Ok(());
        }
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(bytes)).entries()? {
            let entry = entry?;
            let mut content = Vec::new();
            let path = entry.path()?.to_string_lossy().into_owned();
            *budget -= entry.take(*budget).read_to_end(&mut content)? as u64;
            if *budget == 0 || depth > MOST_NESTING {
                let limits = format!("{} MiB, or {MOST_NESTING} archives deep", MOST_UNPACKED >> 20);
                return Err(std::io::Error::other(format!("it unpacks to more than {limits}")));
            }
            self.scan(&path, &content, depth + 1, budget)?;
        }
        Ok(())
    }
}

impl Programs {
    async fn chart_files(&self, chart: &Chart) -> Result<FileSet> {
        let mut files = chart.files.clone();
        for (path, download) in &chart.downloads {
            files.insert(path.clone(), self.archive(download).await?);
        }
        Ok(files)
    }

    async fn uses_of(&self, chart: &Chart, key: String) -> Result<ChartUses> {
        let work = async {
            let mut uses = ChartUses::default();
            let mut budget = MOST_UNPACKED;
            for (path, bytes) in self.chart_files(chart).await? {
                let unreadable = |error| Error::permanent(format!("cannot read the chart's archive {path}: {error}"));
                uses.scan(&path, &bytes, 0, &mut budget).map_err(unreadable)?;
            }
            Ok((uses, 0))
        };
        self.chart_uses.get(key, work).await
    }

    /// Renders twice, to learn whether the chart generates values.
    async fn template(&self, input: &ChartInput<'_>, flags: &[String], looks_up: bool) -> Result<ChartOutput> {
        let mut helm = command(ports::HELM)?;
        let copy = scratch(input.has_secrets)?;
        write_files(copy.path(), &self.chart_files(input.chart).await?)?;
        for (key, _) in std::env::vars_os().filter(|(key, _)| key.to_string_lossy().starts_with("HELM_")) {
            helm.env_remove(key);
        }
        helm.current_dir(&copy).env("KUBECONFIG", "/dev/null").env("KUBECACHEDIR", copy.path().join("cache"));
        helm.args(["template", input.release]).arg(copy.path().join(&input.chart.path));
        helm.args(["--include-crds", "--skip-tests", "--values=-"]).args(flags);
        let mut access = None;
        if let Some(cluster) = input.cluster
            && looks_up
        {
            let folder = access.insert(scratch(std::path::Path::new(MEMORY).is_dir())?).path();
            let kubeconfig = cluster.kubeconfig().await?.expose().as_bytes().into();
            write_files(folder, &FileSet::from([("kubeconfig".to_owned(), kubeconfig)]))?;
            helm.arg("--dry-run=server").env("KUBECONFIG", folder.join("kubeconfig"));
        }
        let values = input.values.to_string();
        let first = self.run(&mut helm, values.as_bytes()).await?;
        let second = self.run(&mut helm, values.as_bytes()).await?;
        Ok(ChartOutput { second: (second != first).then(|| second.into()), first: first.into() })
    }

    pub(super) async fn render_or_share(&self, input: &ChartInput<'_>) -> Result<ChartOutput> {
        let chart = input.chart.digest();
        let values = input.values.to_string();
        let mut uses = self.uses_of(input.chart, chart.clone()).await?;
        uses.scan_text(values.as_bytes());
        let mut flags = vec![format!("--namespace={}", input.namespace)];
        if input.is_upgrade {
            flags.push("--is-upgrade".to_owned());
        }
        if uses.capabilities {
            let mut api_versions = input.api_versions.clone();
            if let Some(cluster) = input.cluster {
                api_versions.extend(cluster.api_versions().await?);
            }
            flags.push(format!("--kube-version={}", input.kubernetes_version));
            flags.extend(api_versions.iter().map(|version| format!("--api-versions={version}")));
        }
        if uses.lookup {
            return self.template(input, &flags, true).await;
        }
        let mut own = None;
        let work = async {
            let output: &ChartOutput = own.insert(self.template(input, &flags, false).await?);
            let shared: Option<Arc<str>> = output.second.is_none().then(|| output.first.clone());
            Ok((shared, output.first.len()))
        };
        let key = digest([input.release, &chart, &values].into_iter().chain(flags.iter().map(String::as_str)));
        match (self.renderings.get(key, work).await?, own) {
            (_, Some(output)) => Ok(output),
            (Some(first), None) => Ok(ChartOutput { first, second: None }),
            (None, None) => self.template(input, &flags, false).await,
        }
    }
}
