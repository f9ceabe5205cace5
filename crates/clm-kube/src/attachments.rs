//! The volumes that are attached to nodes. The API cannot select them by node, so all the drains of a cluster share
//! one watch, for as long as any of them asks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use clm_engine::lock;
use clm_engine::ports::{Error, Event, Result, Watch};
use futures::StreamExt;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::Api;
use tokio::sync::{mpsc, oneshot};

use crate::session::Session;

/// The watch ends once it has answered nobody for this long.
const LINGER: Duration = Duration::from_secs(40);

struct Attachment {
    name: String,
    node: String,
    volume: Option<String>,
}

fn attachment(VolumeAttachment { metadata, spec, .. }: VolumeAttachment) -> Attachment {
    Attachment {
        name: metadata.name.unwrap_or_default(),
        node: spec.node_name,
        volume: spec.source.persistent_volume_name,
    }
}

fn on<'a>(node: &str, attachments: impl IntoIterator<Item = &'a Attachment>) -> Vec<String> {
    attachments.into_iter().filter(|it| it.node == node).filter_map(|it| it.volume.clone()).collect()
}

/// A node's name, and where its volumes go.
type Question = (String, oneshot::Sender<Result<Vec<String>>>);

#[derive(Default)]
pub struct Attachments {
    sender: Mutex<Option<mpsc::UnboundedSender<Question>>>,
}

/// Answers from the watch once that has listed them. If it breaks, those who wait get the error.
async fn follow(mut watch: Watch<Attachment>, mut questions: mpsc::UnboundedReceiver<Question>) {
    let mut known = BTreeMap::new();
    let mut is_listed = false;
    let mut idle = Box::pin(tokio::time::sleep(LINGER));
    let error = loop {
        tokio::select! {
            // A question comes first, so that a role which allows only listing gets its answer before the watch fails.
            biased;
            Some((node, answer)) = questions.recv(), if is_listed => {
                answer.send(Ok(on(&node, known.values()))).ok();
                idle.set(tokio::time::sleep(LINGER));
            }
            event = watch.next() => match event.unwrap_or_else(|| Err(Error::transient("the watch ended"))) {
                Ok(Event::Reset(all)) => {
                    known = all.into_iter().map(|it| (it.name.clone(), it)).collect();
                    is_listed = true;
                }
                Ok(Event::Upsert(it)) => drop(known.insert(it.name.clone(), it)),
                Ok(Event::Remove(it)) => drop(known.remove(&it.name)),
                Err(error) => break error,
            },
            () = &mut idle => break Error::transient("the attachments of volumes were not listed in time"),
        }
    };
    questions.close();
    while let Some((_, answer)) = questions.recv().await {
        answer.send(Err(error.clone())).ok();
    }
}

impl Session {
    pub(crate) async fn attached_volumes(&self, node: &str) -> Result<Vec<String>> {
        let (sender, answer) = oneshot::channel();
        {
            let mut current = lock(&self.attachments().sender);
            current.take_if(|questions| questions.is_closed());
            let questions = current.get_or_insert_with(|| {
                let (questions, receiver) = mpsc::unbounded_channel();
                tokio::spawn(follow(self.watch(Api::all, None, attachment), receiver));
                questions
            });
            questions.send((node.to_owned(), sender)).ok();
        }
        answer.await.unwrap_or_else(|_| Err(Error::transient("the watch ended")))
    }
}
