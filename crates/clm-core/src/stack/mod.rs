//! CloudFormation stacks: what their states allow, and which changes are too dangerous to make unasked.

mod contrast;
mod outline;

use std::fmt;

pub use contrast::Contrast;
pub use outline::{GroupOutline, Outline, without_desired_capacity};

use crate::Strings;
use crate::difference::Field;

/// A cluster's own stack has this tag, and hands it on to its resources.
pub const MAIN_STACK_TAG: &str = "cluster-lifecycle-controller.zalando.org/main-stack";
pub const GROUP_TYPE: &str = "AWS::AutoScaling::AutoScalingGroup";

/// The largest template that goes in the request, in bytes. Larger ones go through S3.
pub const INLINE_LIMIT: usize = 51_200;

/// A stack as the channel wants it.
#[derive(Clone, PartialEq)]
pub struct StackSpec {
    pub name: String,
    /// The file in the channel.
    pub origin: String,
    pub body: String,
    pub tags: Strings,
    pub outline: Outline,
}

/// The body can hold secrets.
impl fmt::Debug for StackSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StackSpec({})", self.name)
    }
}

/// A stack as it is.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stack {
    /// Unlike the name, this still finds the stack once it is deleted.
    pub id: String,
    pub name: String,
    pub status: String,
    pub reason: String,
    pub protected: bool,
    pub tags: Strings,
    pub outputs: Strings,
}

/// What a status leaves `clm` to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    /// An operation is under way. It is never cancelled, only waited for.
    Busy,
    /// It works, and can be updated.
    Working,
    /// It never came to be. It can only be deleted, and made again.
    NeverCreated,
    /// An update failed, and so did going back.
    RollbackStuck,
    /// An update failed with rollback turned off, and must be rolled back first.
    HalfUpdated,
    Deleted,
    /// Whatever is in it may be in use, and no safe step is known. A person has to look.
    Broken,
}

impl Stack {
    pub fn condition(&self) -> Condition {
        match self.status.as_str() {
            // A change set made the name and nothing else. No operation is under way.
            "REVIEW_IN_PROGRESS" | "ROLLBACK_COMPLETE" | "ROLLBACK_FAILED" | "CREATE_FAILED" => Condition::NeverCreated,
            "CREATE_COMPLETE" | "UPDATE_COMPLETE" | "UPDATE_ROLLBACK_COMPLETE" => Condition::Working,
            "IMPORT_COMPLETE" | "IMPORT_ROLLBACK_COMPLETE" => Condition::Working,
            "UPDATE_ROLLBACK_FAILED" => Condition::RollbackStuck,
            "UPDATE_FAILED" => Condition::HalfUpdated,
            "DELETE_COMPLETE" => Condition::Deleted,
            status if status.ends_with("_IN_PROGRESS") => Condition::Busy,
            _ => Condition::Broken,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Add,
    Modify,
    /// Certainly, or possibly for anything but a group. Every new launch template version "may" replace its group.
    Replace,
    Remove,
}

/// One line of a change set.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Change {
    pub logical_id: String,
    pub physical_id: String,
    pub resource_type: String,
    pub effect: Effect,
    /// The names of the properties that change.
    pub properties: Vec<String>,
    /// In a plan, what the template's text says that they change from and to.
    pub values: Vec<Field>,
}

/// Losing one of these loses machines that nobody drained, a control plane, or its data.
const PRECIOUS: [&str; 5] = [
    "AWS::EKS::Cluster",
    "AWS::EKS::Nodegroup",
    "AWS::EC2::Instance",
    "AWS::EC2::Volume",
    "AWS::CloudFormation::Stack",
];

/// The properties of a group whose change sets off its `UpdatePolicy`.
const ROLL_TRIGGERS: [&str; 5] =
    ["LaunchTemplate", "LaunchConfigurationName", "MixedInstancesPolicy", "VPCZoneIdentifier", "PlacementGroup"];

/// What a stack is for, which decides what must survive its update.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    General,
    /// Its machines are not nodes, so its `UpdatePolicy` is the only way to replace them. Its backups and its role
    /// must not go either.
    Etcd,
}

impl Change {
    /// Why this change must not be made unasked, if it must not. `populated` says that its group has instances.
    pub fn hazard(&self, outline: &Outline, purpose: Purpose, populated: bool) -> Option<String> {
        let Self { logical_id, resource_type, .. } = self;
        let is_group = resource_type == GROUP_TYPE;
        let precious = is_group && populated
            || PRECIOUS.contains(&resource_type.as_str())
            || purpose == Purpose::Etcd && ["AWS::S3::Bucket", "AWS::IAM::Role"].contains(&resource_type.as_str());
        let rolls = is_group
            && purpose == Purpose::General
            && outline.groups.get(logical_id).is_some_and(|group| group.rolls_itself)
            && (self.properties.is_empty()
                || self.properties.iter().any(|name| ROLL_TRIGGERS.contains(&name.as_str())));
        match self.effect {
            Effect::Replace if precious => Some(format!("it would replace {logical_id} ({resource_type})")),
            Effect::Remove if precious => Some(format!("it would delete {logical_id} ({resource_type})")),
            Effect::Modify if precious && rolls => {
                Some(format!("the UpdatePolicy of {logical_id} would terminate its instances without draining them"))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_has_its_condition() {
        let expected = [
            (
                Condition::Working,
                "CREATE_COMPLETE UPDATE_COMPLETE UPDATE_ROLLBACK_COMPLETE IMPORT_COMPLETE IMPORT_ROLLBACK_COMPLETE",
            ),
            (Condition::NeverCreated, "CREATE_FAILED ROLLBACK_COMPLETE ROLLBACK_FAILED REVIEW_IN_PROGRESS"),
            (
                Condition::Busy,
                "CREATE_IN_PROGRESS ROLLBACK_IN_PROGRESS DELETE_IN_PROGRESS UPDATE_IN_PROGRESS IMPORT_IN_PROGRESS",
            ),
            (
                Condition::Busy,
                "UPDATE_COMPLETE_CLEANUP_IN_PROGRESS UPDATE_ROLLBACK_IN_PROGRESS IMPORT_ROLLBACK_IN_PROGRESS",
            ),
            (Condition::Busy, "UPDATE_ROLLBACK_COMPLETE_CLEANUP_IN_PROGRESS"),
            (Condition::RollbackStuck, "UPDATE_ROLLBACK_FAILED"),
            (Condition::HalfUpdated, "UPDATE_FAILED"),
            (Condition::Deleted, "DELETE_COMPLETE"),
            (Condition::Broken, "DELETE_FAILED IMPORT_ROLLBACK_FAILED SOMETHING_NEW"),
        ];
        for (condition, statuses) in expected {
            for status in statuses.split(' ') {
                assert_eq!(Stack { status: status.into(), ..Stack::default() }.condition(), condition, "{status}");
            }
        }
    }

    #[test]
    fn only_changes_that_lose_machines_or_data_are_hazards() {
        let template =
            format!("Resources:\n  G:\n    Type: {GROUP_TYPE}\n    UpdatePolicy: {{AutoScalingRollingUpdate: {{}}}}");
        let outline = Outline::read(&template).unwrap().unwrap();
        for (kind, effect, property, purpose, populated, hazard) in [
            (GROUP_TYPE, Effect::Replace, "", Purpose::General, true, true),
            (GROUP_TYPE, Effect::Remove, "", Purpose::General, false, false),
            (GROUP_TYPE, Effect::Modify, "LaunchTemplate", Purpose::General, true, true),
            (GROUP_TYPE, Effect::Modify, "MaxSize", Purpose::General, true, false),
            (GROUP_TYPE, Effect::Modify, "LaunchTemplate", Purpose::Etcd, true, false),
            ("AWS::EKS::Cluster", Effect::Replace, "", Purpose::General, false, true),
            ("AWS::S3::Bucket", Effect::Remove, "", Purpose::Etcd, false, true),
            ("AWS::IAM::Role", Effect::Replace, "", Purpose::General, false, false),
        ] {
            let logical_id = "G".into();
            let physical_id = "g".into();
            let properties = vec![property.to_owned()];
            let change =
                Change { logical_id, physical_id, resource_type: kind.into(), effect, properties, values: Vec::new() };
            assert_eq!(change.hazard(&outline, purpose, populated).is_some(), hazard, "{change:?}");
        }
    }
}
