//! Carries out the entries of `deletions.yaml`.

use clm_core::manifest::Deletion;

use crate::ports::ClusterApi;
use crate::{Task, TaskError, go_clm};

/// Gives how many objects it has deleted.
pub async fn delete(task: &Task, api: &dyn ClusterApi, deletions: &[Deletion]) -> Result<usize, TaskError> {
    let mut count = 0;
    for deletion in deletions {
        let Some(objects) = task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?
        else {
            task.warn(format_args!(
                "{}: the cluster has no kind {:?}, so there is nothing to delete",
                deletion.origin, deletion.kind
            ));
            continue;
        };
        for object in objects {
            let name = format!(
                "{} {}{}",
                object.kind,
                object.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default(),
                object.name
            );
            task.take_place().await?;
            let what = format!("delete {name} for {}", deletion.origin);
            if deletion.kind == "Namespace" {
                let consent = go_clm::consent_to_deletion(&object.name, task.clock.now());
                task.write(&what, || api.patch(&object, &consent)).await?;
            }
            task.write(&what, || api.delete(&object, deletion)).await?;
            task.did(format_args!("deleted {name}"));
            count += 1;
        }
    }
    Ok(count)
}
