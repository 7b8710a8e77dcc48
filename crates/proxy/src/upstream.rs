//! The upstream connection that belongs to one connection from the guest.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::body::ProxyBody;
use crate::socket::ResettingSocket;
use crate::supervisor::SupervisorClient;
use crate::tls::{HTTP_2, read_ahead};
use agentguard_proxy_protocol::{ProxyQuery, ProxyTarget, SupervisorAnswer};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum size of a request's headers, and the buffer size for each direction of a stream.
pub const BUFFER_SIZE: usize = 64 << 10;
pub const STREAM_WINDOW: u32 = 512 << 10;
pub const CONNECTION_WINDOW: u32 = 1 << 20;

enum Sender {
    Http1(http1::SendRequest<ProxyBody>),
    Http2(http2::SendRequest<ProxyBody>),
}

#[derive(Default)]
struct UpstreamState {
    sender: Option<Sender>,
    /// Dropping this value resets an HTTP/1 connection, or the open streams of an HTTP/2
    /// connection.
    driver: JoinSet<hyper::Result<()>>,
}

/// An HTTP connection to the upstream server, which is reopened on demand.
pub struct Upstream {
    supervisor: Arc<SupervisorClient>,
    pub target: ProxyTarget,
    /// The TLS configuration, or `None` for plain HTTP.
    tls: Option<Arc<ClientConfig>>,
    state: Mutex<UpstreamState>,
}

fn rejects_certificate(error: &std::io::Error) -> bool {
    let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
    matches!(inner, Some(rustls::Error::InvalidCertificate(_)))
}

/// Returns whether the error means that the server's certificate was rejected.
pub fn is_untrusted(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(rejects_certificate)
}

fn explain(name: &str, error: std::io::Error) -> anyhow::Error {
    let message = if rejects_certificate(&error) {
        format!(
            "the node does not trust the certificate of {name}; if it is self-signed or from a private CA, give it to `agentguard secret set NAME --ca FILE`"
        )
    } else {
        format!("the TLS handshake with {name} failed")
    };
    anyhow::Error::new(error).context(message)
}

impl UpstreamState {
    async fn handshake(
        &mut self,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        is_http_2: bool,
    ) -> Result<()> {
        let socket = TokioIo::new(socket);
        self.driver = JoinSet::new();
        self.sender = Some(if is_http_2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW);
            let (sender, connection) = builder.handshake(socket).await?;
            self.driver.spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::Builder::new()
                .preserve_header_case(true)
                .max_buf_size(BUFFER_SIZE)
                .handshake(socket)
                .await?;
            self.driver.spawn(connection.with_upgrades());
            Sender::Http1(sender)
        });
        Ok(())
    }
}

impl Upstream {
    pub fn new(
        supervisor: Arc<SupervisorClient>,
        target: ProxyTarget,
        tls: Option<Arc<ClientConfig>>,
    ) -> Self {
        Self {
            supervisor,
            target,
            tls,
            state: Mutex::default(),
        }
    }

    /// Performs the TLS and HTTP handshakes on `socket`. Returns whether the server uses HTTP/2.
    async fn open(&self, state: &mut UpstreamState, socket: ResettingSocket) -> Result<bool> {
        let Some(config) = &self.tls else {
            return state.handshake(socket, false).await.map(|()| false);
        };
        let name = self
            .target
            .name
            .clone()
            .context("the connection has no server name")?;
        let handshake = TlsConnector::from(config.clone())
            .connect(name.clone().try_into()?, read_ahead(socket));
        let socket = timeout(HANDSHAKE_TIMEOUT, handshake)
            .await?
            .map_err(|error| explain(&name, error))?;
        let is_http_2 = socket.get_ref().1.alpn_protocol() == Some(HTTP_2);
        state.handshake(socket, is_http_2).await.map(|()| is_http_2)
    }

    /// Opens the connection on its initial socket. Returns whether the server uses HTTP/2.
    pub async fn adopt(&self, socket: ResettingSocket) -> Result<bool> {
        self.open(&mut *self.state.lock().await, socket).await
    }

    /// Reconnects after the server has closed an idle connection, without affecting the guest's
    /// connection.
    async fn reopen(&self, state: &mut UpstreamState) -> Result<()> {
        match self
            .supervisor
            .query(ProxyQuery::Connect(self.target.clone()))
            .await?
        {
            (SupervisorAnswer::Allowed { has_secret }, Some(socket))
                if has_secret == self.tls.is_some() =>
            {
                self.open(state, socket).await.map(drop)
            }
            (SupervisorAnswer::Refused(why) | SupervisorAnswer::Failed { why, .. }, _) => {
                bail!(why)
            }
            _ => bail!("the policy has changed"),
        }
    }

    /// Closes the connection cleanly. Called after the guest has closed its side cleanly.
    pub async fn close(&self) {
        let close = async {
            let mut state = self.state.lock().await;
            state.sender = None;
            state.driver.join_next().await
        };
        let _ = timeout(HANDSHAKE_TIMEOUT, close).await;
    }

    pub async fn send(&self, request: Request<ProxyBody>) -> Result<Response<Incoming>> {
        let mut state = self.state.lock().await;
        let is_usable = match &mut state.sender {
            Some(Sender::Http1(sender)) => sender.ready().await.is_ok(),
            Some(Sender::Http2(sender)) => sender.ready().await.is_ok(),
            None => false,
        };
        if !is_usable {
            self.reopen(&mut state).await?;
        }
        match state
            .sender
            .as_mut()
            .context("the proxy is not connected to the server")?
        {
            Sender::Http1(sender) => Ok(sender.send_request(request).await?),
            Sender::Http2(sender) => {
                let response = sender.send_request(request);
                drop(state);
                Ok(response.await?)
            }
        }
    }
}
