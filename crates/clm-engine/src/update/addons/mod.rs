//! Add-ons: rendering them with their makers' programs, and installing them in their order.

mod helm;
mod install;
mod render;
mod taint;
mod wait;

use std::time::Duration;

use clm_core::manifest::Manifest;
use serde::{Deserialize, Serialize};

pub(super) use install::Installer;
pub use render::AddonRenderer;

/// What an add-on has rendered to. A copy is kept in the cluster, and is used for as long as its input stays the same.
/// So an unchanged add-on runs no program, and a chart's generated values stay.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bundle {
    /// The digest of its chart and values, or of its files.
    pub source: String,
    /// The digest of what a chart was told of the cluster.
    pub capabilities: String,
    /// A chart's namespace, which is made if it is missing.
    pub namespace: Option<String>,
    pub objects: Vec<Manifest>,
    /// In the order in which they run.
    pub hooks: Vec<Manifest>,
    /// The lines of those that a chart has made from secret values.
    pub secret_lines: Vec<String>,
}

pub struct Addon {
    pub name: String,
    pub bundle: Bundle,
    /// Of the bundle, if the cluster has that copy already.
    pub stored_digest: Option<String>,
    /// In the order in which they are applied, with the last word on each that the channel has twice.
    pub objects: Vec<Manifest>,
    /// It was installed before it got this source, by `clm` or by Helm.
    pub is_upgrade: bool,
    /// Helm has installed just these objects, so no hook is due.
    pub is_installed_by_helm: bool,
    pub waits: bool,
    pub timeout: Option<Duration>,
    /// The add-ons that it names, and those that define its kinds.
    pub after: Vec<String>,
    pub before_nodes: bool,
}

impl Addon {
    /// `moment` is `pre` or `post`.
    pub fn hooks(&self, moment: &str) -> Vec<&Manifest> {
        let event = format!("{moment}-{}", if self.is_upgrade { "upgrade" } else { "install" });
        let due = self.bundle.hooks.iter().filter(|hook| clm_render::addons::hooks::runs_at(hook, &event));
        if self.is_installed_by_helm { Vec::new() } else { due.collect() }
    }
}

/// The names of an add-on and of all that it comes after, at any remove.
pub(super) fn with_predecessors<'a>(all: &'a [Addon], name: &'a str) -> Vec<&'a str> {
    let mut found = vec![name];
    let mut at = 0;
    while let Some(name) = found.get(at).copied() {
        for earlier in all.iter().filter(|addon| addon.name == name).flat_map(|addon| &addon.after) {
            if !found.contains(&earlier.as_str()) {
                found.push(earlier);
            }
        }
        at += 1;
    }
    found
}
