//! What the simulated account has outside its stacks, behind the engine's ports.

use async_trait::async_trait;
use clm_core::Strings;
use clm_core::remnants::{self, DnsRecord, Remnant, Rule, Tagged};
use clm_core::upgrade_check::aws::SubnetUse;
use clm_engine::ports::*;

use crate::World;
use crate::aws::{self, Sort};
use crate::cloud_port::refused;

fn has_all(tags: &Strings, wanted: &Strings) -> bool {
    wanted.iter().all(|(key, value)| tags.get(key) == Some(value))
}

/// A group that no stack has stands in for Karpenter.
#[async_trait]
impl Compute for World {
    async fn machines(&self, tags: &Strings) -> Result<Vec<Machine>> {
        let machine = |(group, it): (&aws::Group, &aws::Instance)| Machine {
            id: it.id.clone(),
            zone: it.zone.clone(),
            image: it.image.clone(),
            launched: it.launched,
            tags: group.tags.clone(),
        };
        self.read(|state| {
            Ok(state.aws.instances().filter(|(group, _)| has_all(&group.tags, tags)).map(machine).collect())
        })
        .await
    }

    /// They are all in one.
    async fn subnets_of(&self, instances: &[String]) -> Result<Vec<SubnetUse>> {
        let id = "subnet-1".to_owned();
        let instances = instances.iter().cloned().collect();
        self.read(|state| Ok(vec![SubnetUse { id, free_addresses: state.aws.free_addresses(), instances }])).await
    }

    async fn user_data(&self, instance: &str) -> Result<Vec<u8>> {
        self.read(|state| {
            let data = state
                .aws
                .instances()
                .find(|(_, it)| it.id == instance)
                .and_then(|(_, it)| state.aws.launch_data(&it.template.0, it.template.1));
            Ok(data.and_then(|data| data["UserData"].as_str()).unwrap_or_default().into())
        })
        .await
    }

    /// Karpenter launches again for as long as the pool has its NodePool and its controller runs.
    async fn terminate(&self, instance: &str) -> Result<()> {
        self.write(format!("terminate {instance}"), |state| {
            let Some((group, _)) = state.aws.instances().find(|(_, it)| it.id == instance) else { return Ok(()) };
            let has_pool = state.kube.objects.keys().any(|(kind, _, name)| kind == "NodePool" && *name == group.name);
            let is_stopped = state
                .kube
                .objects
                .values()
                .any(|object| object["metadata"]["name"] == "karpenter" && object["spec"]["replicas"] == 0);
            state.aws.terminate(instance, !has_pool || is_stopped, "clm").map_err(refused)
        })
        .await
    }

    async fn loose_things(&self, kind: Loose, tags: &Strings) -> Result<Vec<(Tagged, bool)>> {
        self.read(|state| {
            let all: Vec<_> = match kind {
                Loose::Volume => state.aws.volumes.iter().map(|(id, own)| (id, own, true)).collect(),
                Loose::Interface => {
                    state.aws.things_of(Sort::Interface).map(|(id, it)| (id, &it.tags, !it.is_held)).collect()
                }
            };
            Ok(all
                .into_iter()
                .filter(|(_, own, _)| has_all(own, tags))
                .map(|(id, own, is_free)| (Tagged { id: id.clone(), tags: own.clone() }, is_free))
                .collect())
        })
        .await
    }

    async fn discard(&self, _kind: Loose, id: &str) -> Result<()> {
        self.write(format!("discard {id}"), |state| {
            state.aws.volumes.remove(id);
            state.aws.delete_thing(id).map_err(refused)
        })
        .await
    }
}

#[async_trait]
impl Remnants for World {
    async fn tagged(&self, kind: remnants::RemnantKind) -> Result<Vec<Tagged>> {
        let tagged = |(id, thing): (&String, &aws::Thing)| Tagged { id: id.clone(), tags: thing.tags.clone() };
        self.read(|state| Ok(state.aws.things_of(Sort::Listed(kind)).map(tagged).collect())).await
    }

    async fn rules(&self) -> Result<Vec<Rule>> {
        self.read(|state| Ok(state.aws.rules.clone())).await
    }

    async fn records(&self) -> Result<Vec<DnsRecord>> {
        self.read(|state| Ok(state.aws.records.clone())).await
    }

    async fn remove(&self, remnant: &Remnant) -> Result<()> {
        let remove = |aws: &mut aws::Account| match remnant {
            Remnant::Resource(_, id) => {
                aws.delete_thing(id).inspect_err(|_| _ = aws.things.get_mut(id).map(|it| it.is_held = false))
            }
            Remnant::Rule(rule) => {
                aws.rules.retain(|other| other != rule);
                Ok(())
            }
            Remnant::Records(claimed) => {
                aws.delete_records(&[&claimed.records[..], std::slice::from_ref(&claimed.claim)].concat())
            }
        };
        let conflict = |refusal: aws::Refusal| Error::new(Kind::Conflict, refusal.message);
        self.write(format!("remove {remnant}"), |state| remove(&mut state.aws).map_err(conflict)).await
    }
}

#[async_trait]
impl Terminator for World {
    async fn terminate(&self, instance: &str, decrement: bool) -> Result<()> {
        let what = format!("the agent terminates {instance}");
        self.write(what, |state| state.aws.terminate(instance, decrement, "clm-agent").map_err(refused)).await
    }
}
