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

use crate::body::Stream;
use crate::socket::Socket;
use crate::supervisor::Keeper;
use crate::tls::{HTTP_2, read_ahead};
use agentguard_proxy_protocol::{Answer, Question, Target};

pub const HANDSHAKE: Duration = Duration::from_secs(10);
/// The maximum size of a request's headers, and the buffer size for each direction of a stream.
pub const BUFFER: usize = 64 << 10;
pub const STREAM_WINDOW: u32 = 512 << 10;
pub const CONNECTION_WINDOW: u32 = 1 << 20;

enum Sender {
    One(http1::SendRequest<Stream>),
    Two(http2::SendRequest<Stream>),
}

#[derive(Default)]
struct State {
    sender: Option<Sender>,
    /// Dropping it resets an HTTP/1 connection, or the open streams of an HTTP/2 connection.
    driver: JoinSet<hyper::Result<()>>,
}

/// An HTTP connection to the upstream server, which is reopened on demand.
pub struct Upstream {
    keeper: Arc<Keeper>,
    pub target: Target,
    /// The TLS configuration, or `None` for plain HTTP.
    tls: Option<Arc<ClientConfig>>,
    state: Mutex<State>,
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
            "the node does not trust the certificate of {name}; it must be for that name, and signed by a separate CA that the node has"
        )
    } else {
        format!("the TLS handshake with {name} failed")
    };
    anyhow::Error::new(error).context(message)
}

impl State {
    async fn speak(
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
            Sender::Two(sender)
        } else {
            let (sender, connection) = http1::Builder::new()
                .preserve_header_case(true)
                .max_buf_size(BUFFER)
                .handshake(socket)
                .await?;
            self.driver.spawn(connection.with_upgrades());
            Sender::One(sender)
        });
        Ok(())
    }
}

impl Upstream {
    pub fn new(supervisor: Arc<Keeper>, target: Target, tls: Option<Arc<ClientConfig>>) -> Self {
        Self {
            keeper: supervisor,
            target,
            tls,
            state: Mutex::default(),
        }
    }

    /// Performs the TLS and HTTP handshakes on `socket`. Returns whether the server uses HTTP/2.
    async fn open(&self, state: &mut State, socket: Socket) -> Result<bool> {
        let Some(config) = &self.tls else {
            return state.speak(socket, false).await.map(|()| false);
        };
        let name = self
            .target
            .name
            .clone()
            .context("the connection has no server name")?;
        let handshake = TlsConnector::from(config.clone())
            .connect(name.clone().try_into()?, read_ahead(socket));
        let socket = timeout(HANDSHAKE, handshake)
            .await?
            .map_err(|error| explain(&name, error))?;
        let is_http_2 = socket.get_ref().1.alpn_protocol() == Some(HTTP_2);
        state.speak(socket, is_http_2).await.map(|()| is_http_2)
    }

    /// Opens the connection on its initial socket. Returns whether the server uses HTTP/2.
    pub async fn adopt(&self, socket: Socket) -> Result<bool> {
        self.open(&mut *self.state.lock().await, socket).await
    }

    /// Reconnects after the server has closed an idle connection, without affecting the guest's
    /// connection.
    async fn reopen(&self, state: &mut State) -> Result<()> {
        match self
            .keeper
            .ask(Question::Connect(self.target.clone()))
            .await?
        {
            (Answer::Allowed { has_secret }, Some(socket)) if has_secret == self.tls.is_some() => {
                self.open(state, socket).await.map(drop)
            }
            (Answer::Refused(why) | Answer::Failed { why, .. }, _) => bail!(why),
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
        let _ = timeout(HANDSHAKE, close).await;
    }

    pub async fn send(&self, request: Request<Stream>) -> Result<Response<Incoming>> {
        let mut state = self.state.lock().await;
        let is_usable = match &mut state.sender {
            Some(Sender::One(sender)) => sender.ready().await.is_ok(),
            Some(Sender::Two(sender)) => sender.ready().await.is_ok(),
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
            Sender::One(sender) => Ok(sender.send_request(request).await?),
            Sender::Two(sender) => {
                let response = sender.send_request(request);
                drop(state);
                Ok(response.await?)
            }
        }
    }
}
