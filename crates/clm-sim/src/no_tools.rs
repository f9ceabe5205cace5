//! The simulation runs no other program, so its add-ons are folders of plain files.

use std::sync::Arc;

use async_trait::async_trait;
use clm_core::secret::Secret;
use clm_engine::ports::{self, ChartInput, ChartOutput, Error, Result, Tools};
use clm_render::addons::Overlay;
use clm_render::sops::Encrypted;

pub struct NoTools;

fn missing<T>(program: &str) -> Result<T> {
    Err(Error::permanent(format!("the simulation has no {program}")))
}

#[async_trait]
impl Tools for NoTools {
    async fn version(&self, program: &str) -> Result<String> {
        missing(program)
    }

    async fn decrypt(&self, _file: &Encrypted) -> Result<Secret> {
        missing(ports::SOPS)
    }

    async fn render_chart(&self, _input: &ChartInput<'_>) -> Result<ChartOutput> {
        missing(ports::HELM)
    }

    async fn build_overlay(&self, _overlay: &Overlay, _has_secrets: bool) -> Result<Arc<str>> {
        missing(ports::KUSTOMIZE)
    }
}
