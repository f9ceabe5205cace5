//! Limits what an API server can make this process hold.

use std::fmt;

use futures::StreamExt;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use kube::Client;
use kube::client::Body;

/// Room for a page of 500 large objects.
const LARGEST_ANSWER: usize = 256 << 20;
/// Of Nodes, pods and budgets. Many watches run at once.
const LARGEST_WATCHED: usize = 64 << 20;

pub fn too_large() -> String {
    format!("the answer is larger than {} MiB", LARGEST_ANSWER >> 20)
}

#[derive(Debug)]
pub struct Overflow;

impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an event or a page of a watch is larger than {} MiB", LARGEST_WATCHED >> 20)
    }
}

impl std::error::Error for Overflow {}

/// `None` if it is too large.
pub async fn read_body(mut body: Body) -> Result<Option<Vec<u8>>, kube::Error> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame?.into_data() else { continue };
        if bytes.len() + data.len() > LARGEST_ANSWER {
            return Ok(None);
        }
        bytes.extend_from_slice(&data);
    }
    Ok(Some(bytes))
}

/// For the library's watcher, which reads its bodies itself. A watch has one event a line, and each is an answer.
pub fn for_watching(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let client = client.clone();
        async move {
            let is_watch = request.uri().query().unwrap_or_default().split('&').any(|part| part == "watch=true");
            let response = client.send(request).await?;
            let has_events = is_watch && response.status().is_success();
            let mut size = 0;
            Ok::<_, kube::Error>(response.map(|body| {
                StreamBody::new(BodyStream::new(body).map(move |frame| {
                    let frame = frame?;
                    let data = frame.data_ref().map_or(&[][..], |data| data);
                    let line_end = has_events.then(|| data.iter().rposition(|byte| *byte == b'\n')).flatten();
                    size = line_end.map_or(size + data.len(), |at| data.len() - at);
                    if size > LARGEST_WATCHED { Err(kube::Error::Service(Overflow.into())) } else { Ok(frame) }
                }))
            }))
        }
    });
    Client::new(service, namespace)
}
