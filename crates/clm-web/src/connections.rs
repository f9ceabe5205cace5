//! Accepts connections, and bounds their time and number. They share the process's file descriptors and memory with
//! git and the state, and must not keep a probe out.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::ServingCertificate;

const MOST_CONNECTIONS: usize = 128;
/// For a client to take an answer and to send the head of its next request, or its handshake and the head of its first.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// When all places are taken, a connection keeps its own for this long: while it is idle, and while it is answered.
const IDLE_GRACE: Duration = Duration::from_millis(200);
const BUSY_GRACE: Duration = Duration::from_secs(2);
const LARGEST_HEAD: usize = 64 << 10;
/// After an error, such as that there is no file descriptor to be had.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The least is the first to give way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Activity {
    /// A request of its own is being worked on.
    is_busy: bool,
    since: Instant,
}

impl Activity {
    fn from_now(is_busy: bool) -> Self {
        Self { is_busy, since: Instant::now() }
    }
}

struct Connection {
    task: AbortHandle,
    activity: watch::Receiver<Activity>,
}

pub async fn serve(listener: TcpListener, routes: Router, certificate: Option<Arc<ServingCertificate>>) -> ! {
    let mut tasks = JoinSet::new();
    let mut open = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        make_room(&mut open, &mut tasks).await;
        let (sender, activity) = watch::channel(Activity::from_now(false));
        let tls = certificate.as_ref().map(|certificate| TlsAcceptor::from(certificate.config()));
        open.push(Connection { task: tasks.spawn(attend(stream, tls, routes.clone(), sender)), activity });
    }
}

/// Closes the connection that has been idle for longest, once it has had its time to speak.
async fn make_room(open: &mut Vec<Connection>, tasks: &mut JoinSet<()>) {
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < MOST_CONNECTIONS {
            return;
        }
        let activities = open.iter().map(|connection| *connection.activity.borrow());
        let Some((least, at)) = activities.zip(0..).min() else { return };
        let due = least.since + if least.is_busy { BUSY_GRACE } else { IDLE_GRACE };
        if due <= Instant::now() {
            open.swap_remove(at).task.abort();
        } else {
            tokio::select! {
                _ = tasks.join_next() => {}
                () = sleep_until(due.min(Instant::now() + IDLE_GRACE)) => {}
            }
        }
    }
}

async fn attend(stream: TcpStream, tls: Option<TlsAcceptor>, routes: Router, activity: watch::Sender<Activity>) {
    let watched = activity.subscribe();
    let talk = async {
        match tls {
            None => answer(stream, routes, activity).await,
            Some(tls) => {
                let Ok(stream) = tls.accept(stream).await else { return };
                answer(stream, routes, activity).await;
            }
        }
    };
    tokio::select! { () = talk => {} () = idle_for_too_long(watched) => {} }
}

async fn idle_for_too_long(mut activity: watch::Receiver<Activity>) {
    loop {
        let Activity { is_busy, since } = *activity.borrow_and_update();
        tokio::select! {
            () = sleep_until(since + IDLE_TIMEOUT), if !is_busy => return,
            changed = activity.changed() => if changed.is_err() { return },
        }
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    activity: watch::Sender<Activity>,
) {
    let service = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
        let routes = routes.clone();
        let activity = activity.clone();
        async move {
            activity.send_replace(Activity::from_now(true));
            let response = routes.oneshot(request).await;
            activity.send_replace(Activity::from_now(false));
            response
        }
    });
    // A client that breaks off is no news.
    http1::Builder::new().max_buf_size(LARGEST_HEAD).serve_connection(TokioIo::new(stream), service).await.ok();
}
