//! A chart's hooks: the objects that are made before or after its others, when it is installed or upgraded.

use clm_core::manifest::Manifest;

const HOOK: &str = "helm.sh/hook";
pub(super) const EVENTS: [&str; 10] = [
    "pre-install",
    "post-install",
    "pre-upgrade",
    "post-upgrade",
    "pre-delete",
    "post-delete",
    "pre-rollback",
    "post-rollback",
    "test",
    "crd-install",
];
const SUPPORTED: [&str; 4] = ["pre-install", "post-install", "pre-upgrade", "post-upgrade"];
/// Among hooks of one weight, what a Job may need goes first.
const WORKLOADS: [&str; 5] = ["DaemonSet", "Deployment", "Job", "Pod", "StatefulSet"];

fn words<'a>(hook: &'a Manifest, annotation: &str) -> impl Iterator<Item = String> + use<'a> {
    let words = hook.annotation(annotation).unwrap_or_default().split(',');
    words.map(|word| word.trim().to_lowercase()).filter(|word| !word.is_empty())
}

#[derive(Default)]
pub struct Sorted {
    pub objects: Vec<Manifest>,
    /// In the order in which they run.
    pub hooks: Vec<Manifest>,
}

/// Drops the tests, and the hooks of the events in `skipped`. It fails for a hook that would never run.
pub fn sort_out(rendered: Vec<Manifest>, skipped: &[String]) -> Result<Sorted, String> {
    let mut sorted = Sorted::default();
    for object in rendered {
        let mut events: Vec<String> = words(&object, HOOK).collect();
        if events.is_empty() {
            sorted.objects.push(object);
            continue;
        }
        events.retain(|event| !event.starts_with("test") && !skipped.contains(event));
        if events.iter().any(|event| SUPPORTED.contains(&event.as_str())) {
            sorted.hooks.push(object.with_annotation(HOOK, &events.join(",")));
        } else if !events.is_empty() {
            return Err(format!(
                "{}: {object} is a {} hook, which clm does not support; to do without it, add skip_hooks: [{}] under helm",
                object.origin,
                events.join(" and "),
                events.join(", ")
            ));
        }
    }
    let weight = |hook: &Manifest| words(hook, "helm.sh/hook-weight").find_map(|word| word.parse::<i64>().ok());
    sorted.hooks.sort_by_key(|hook| {
        (weight(hook).unwrap_or_default(), hook.rank(), WORKLOADS.contains(&hook.kind()), hook.name().to_owned())
    });
    Ok(sorted)
}

/// `event` is one such as `pre-install`.
pub fn runs_at(hook: &Manifest, event: &str) -> bool {
    words(hook, HOOK).any(|word| word == event)
}

/// It does its work and ends.
pub fn is_task(hook: &Manifest) -> bool {
    ["Job", "Pod"].contains(&hook.kind())
}

/// `moment` is `before-hook-creation`, which is the default, `hook-succeeded` or `hook-failed`.
pub fn is_deleted_at(hook: &Manifest, moment: &str) -> bool {
    let policies: Vec<String> = words(hook, "helm.sh/hook-delete-policy").collect();
    // A task that has run cannot run again.
    let is_default = policies.is_empty() || is_task(hook);
    policies.iter().any(|policy| policy == moment) || is_default && moment == "before-hook-creation"
}
