//! Finds out how an object differs from the manifest that was applied, and who has changed it.

use clm_core::drift::{DRIFT, DriftState};
use clm_core::manifest::Manifest;
use clm_core::{difference, list_briefly};
use clm_engine::ports::{Difference, Drift, DryRun, Error, Result};

use crate::apply::Target;
use crate::ownership;
use crate::session::Session;

/// The paths of the fields that an apply would change.
async fn changed_fields(target: &Target<'_>) -> Result<Vec<String>> {
    let DryRun { before, after, .. } = target.dry_run().await?;
    let paths = difference::between(&before, &after, str::to_owned).into_iter().map(|field| field.path);
    let is_kubectls = |path: &String| path.ends_with("/last-applied-configuration") || path == "metadata.annotations";
    Ok(paths.filter(|path| !is_kubectls(path)).collect())
}

pub async fn of(session: &Session, manifest: &Manifest) -> Result<Option<Drift>> {
    let drift = |state, detail: String, repair| Ok(Some(Drift { state, detail, repair }));
    if manifest.annotation(DRIFT) == Some("ignore") {
        return Ok(None);
    }
    let missing = || drift(DriftState::Missing, "is missing".to_owned(), Some(manifest.clone()));
    if session.resource(manifest.api_version(), manifest.kind()).await?.is_none() {
        return missing();
    }
    let target = session.target(manifest).await?;
    let Some(live) = &target.live else { return missing() };
    if live["metadata"]["annotations"][DRIFT] == "ignore" {
        return Ok(None);
    }
    if target.is_terminating() {
        return drift(DriftState::Missing, "is being deleted".to_owned(), None);
    }
    if target.compare().await?.difference == Difference::None {
        return Ok(None);
    }
    let all = changed_fields(&target).await?;
    if all.is_empty() {
        return Ok(None);
    }
    let mut body = target.body.clone();
    let controllers = ownership::yield_to_controllers(&mut body, live);
    let repair = Manifest::new(manifest.origin.clone(), body).map_err(Error::permanent)?;
    let ours =
        if controllers.is_empty() { all.clone() } else { changed_fields(&session.target(&repair).await?).await? };
    if ours.is_empty() {
        let detail = format!("differs in {}, which {} manages", list_briefly(all), list_briefly(controllers));
        return drift(DriftState::ManagedElsewhere, detail, None);
    }
    drift(DriftState::Changed, format!("differs in {}", list_briefly(ours)), Some(repair))
}
