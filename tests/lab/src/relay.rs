//! Passes connections on to a port on loopback, until it is cut.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// Dropping it cuts every connection.
pub struct Relay {
    pub port: u16,
    passed: Arc<AtomicUsize>,
    _server: AbortOnDropHandle<()>,
}

/// As a proxy, it takes only the port from a request, so nothing ever leaves loopback.
async fn pass(client: TcpStream, port: Option<u16>) -> Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while port.is_none() && !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    let asked = || {
        head.split_whitespace()
            .nth(1)?
            .trim_start_matches("http://")
            .split('/')
            .next()?
            .rsplit(':')
            .next()?
            .parse()
            .ok()
    };
    let mut server = TcpStream::connect(("127.0.0.1", port.or_else(asked).unwrap_or_default())).await?;
    if head.starts_with("CONNECT") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    } else {
        server.write_all(head.as_bytes()).await?;
    }
    Ok(tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)?)
}

impl Relay {
    /// Without a port, it is an HTTP proxy.
    pub async fn start(to: Option<u16>) -> Result<Self> {
        Self::start_at("127.0.0.1", to).await
    }

    pub async fn start_at(address: &str, to: Option<u16>) -> Result<Self> {
        let (listener, passed) = (TcpListener::bind((address, 0)).await?, Arc::<AtomicUsize>::default());
        let (port, counter) = (listener.local_addr()?.port(), passed.clone());
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                counter.fetch_add(1, Ordering::Relaxed);
                connections.spawn(pass(client, to));
            }
        });
        Ok(Self { port, passed, _server: AbortOnDropHandle::new(server) })
    }

    pub fn connections(&self) -> usize {
        self.passed.load(Ordering::Relaxed)
    }
}
