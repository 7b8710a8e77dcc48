//! Handles one connection from the guest.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, SetOnce, mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::body::{BodyDirection, ProxyBody, counted};
use crate::exchange::{Upgrade, forward, forward_with_secret};
use crate::hello::{self, ClientHelloInfo};
use crate::refusal::ErrorResponse;
use crate::relay::buffer::MemoryBudget;
use crate::relay::provider::Provider;
use crate::relay::{Inspector, websocket};
use crate::rules;
use crate::socket::ResettingSocket;
use crate::supervisor::SupervisorClient;
use crate::tls::{CertificateAuthority, ClientConfigs, HTTP_2, PROBE, read_ahead};
use crate::upstream::{
    BUFFER_SIZE, CONNECTION_WINDOW, HANDSHAKE_TIMEOUT, STREAM_WINDOW, Upstream, is_untrusted,
};
use agentguard_proxy_protocol::{
    PrivateCa, ProxyMessage, ProxyQuery, ProxyTarget, REFUSAL_ALERT, SupervisorAnswer,
    UNTRUSTED_ALERT,
};
use agentguard_sys::net;

/// How long to wait for the guest's first bytes before connecting to the server, because in some
/// protocols the server sends first.
const SERVER_FIRST_DELAY: Duration = Duration::from_secs(1);
/// The timeout for the next request's headers, and for a ClientHello when names are not checked.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_STREAMS: u32 = 256;

/// The configuration shared by all connections, as of the supervisor's last setup message.
pub struct ProxyConfig {
    pub supervisor: Arc<SupervisorClient>,
    pub clients: Arc<ClientConfigs>,
    pub private_cas: Vec<PrivateCa>,
    pub authority: CertificateAuthority,
    pub checks_names: bool,
    pub has_allowlist: bool,
    pub memory: MemoryBudget,
}

impl ProxyConfig {
    /// Returns the certificates that replace the node's trusted CAs for this server, if any.
    fn private_ca(&self, target: &ProxyTarget) -> Option<String> {
        let server = (target.name.clone()?, target.original.port());
        self.private_cas
            .iter()
            .filter(|ca| ca.servers.contains(&server))
            .map(|ca| ca.certificates.clone())
            .reduce(|all, more| all + &more)
    }
}

/// The terms on which a connection was allowed. They are checked again when the policy changes.
#[derive(Clone)]
struct ConnectionTerms {
    target: ProxyTarget,
    has_secret: bool,
    /// Whether the connection goes to a model API without inspection, which is not permitted under
    /// an allowlist.
    is_open_relay: bool,
    /// The certificates that the server was verified against.
    private_ca: Option<String>,
}

impl ConnectionTerms {
    fn without_secret(target: ProxyTarget) -> Self {
        Self {
            target,
            has_secret: false,
            is_open_relay: false,
            private_ca: None,
        }
    }
}

type Allowed = Arc<SetOnce<ConnectionTerms>>;

async fn serve_http<F>(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_http_2: bool,
    inspector: Option<Inspector>,
    respond: impl Fn(Request<Incoming>, mpsc::Sender<Upgrade>) -> F + Send + 'static,
) -> Result<()>
where
    F: Future<Output = Response<ProxyBody>> + Send + 'static,
{
    let (upgrades, mut upgraded) = mpsc::channel(1);
    let service = service_fn(move |request| {
        let response = respond(request, upgrades.clone());
        async { Ok::<_, Infallible>(response.await) }
    });
    if is_http_2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(BUFFER_SIZE as u32)
            .max_send_buf_size(BUFFER_SIZE)
            .auto_date_header(false);
        return Ok(builder
            .serve_connection(TokioIo::new(guest), service)
            .await?);
    }
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_SIZE)
        .preserve_header_case(true)
        .auto_date_header(false);
    builder
        .serve_connection(TokioIo::new(guest), service)
        .with_upgrades()
        .await?;
    if let Ok(Upgrade {
        guest,
        server,
        log_entry,
    }) = upgraded.try_recv()
    {
        let guest = TokioIo::new(timeout(HANDSHAKE_TIMEOUT, guest).await??);
        let server = TokioIo::new(timeout(HANDSHAKE_TIMEOUT, server).await??);
        let mut guest = counted(guest, log_entry.clone(), BodyDirection::Sent);
        let mut server = counted(server, log_entry.clone(), BodyDirection::Received);
        match inspector {
            Some(inspector) => {
                websocket::relay(&inspector, guest, server, log_entry.as_deref()).await?
            }
            None => _ = tokio::io::copy_bidirectional(&mut guest, &mut server).await?,
        }
    }
    Ok(())
}

/// Serves plain HTTP. The first request's `Host` header selects the server, and every later request
/// must name the same host.
async fn plain_http(
    guest: ResettingSocket,
    target: ProxyTarget,
    shared: Arc<ProxyConfig>,
    allowed: Allowed,
) -> Result<()> {
    let upstream = Arc::new(OnceCell::new());
    let held = upstream.clone();
    let respond = move |request: Request<Incoming>, upgrades| {
        let target = ProxyTarget {
            name: rules::host(request.uri(), request.headers()).filter(|name| name.len() <= 253),
            ..target.clone()
        };
        let supervisor = shared.supervisor.clone();
        let upstream = held.clone();
        let allowed = allowed.clone();
        let connect = async move {
            match supervisor
                .query(ProxyQuery::Connect(target.clone()))
                .await
                .map_err(ErrorResponse::bad_gateway)?
            {
                (SupervisorAnswer::Allowed { has_secret: false }, Some(socket)) => {
                    let target = ProxyTarget {
                        server: socket.peer(),
                        ..target
                    };
                    let _ = allowed.set(ConnectionTerms::without_secret(target.clone()));
                    let upstream = Upstream::new(supervisor, target, None);
                    upstream
                        .adopt(socket)
                        .await
                        .map_err(ErrorResponse::bad_gateway)?;
                    Ok(upstream)
                }
                (SupervisorAnswer::Refused(reason), _) => Err(ErrorResponse::forbidden(format!(
                    "this connection is refused: {reason}"
                ))),
                (SupervisorAnswer::Failed { why, .. }, _) => Err(ErrorResponse::bad_gateway(why)),
                _ => Err(ErrorResponse::bad_gateway(
                    "the node did not provide a connection",
                )),
            }
        };
        async move {
            let forwarded = async {
                let upstream = upstream.get_or_try_init(|| connect).await?;
                forward(request.map(ProxyBody::streamed), upstream, &upgrades, None).await
            };
            forwarded.await.unwrap_or_else(ErrorResponse::response)
        }
    };
    serve_http(guest, false, None, respond).await?;
    if let Some(upstream) = upstream.get() {
        upstream.close().await;
    }
    Ok(())
}

/// Sends a final reply, and closes the connection.
async fn reply_and_close(mut guest: ResettingSocket, reply: &[u8]) -> Result<()> {
    timeout(HANDSHAKE_TIMEOUT, guest.write_all(reply)).await??;
    Ok(guest.shutdown().await?)
}

/// Terminates TLS for a host that has a secret. If the server is unreachable or its certificate is
/// untrusted, each request gets an error response with the reason.
async fn terminate_tls(
    guest: ResettingSocket,
    target: ProxyTarget,
    hello: &ClientHelloInfo,
    socket: Option<ResettingSocket>,
    shared: &ProxyConfig,
    allowed: Allowed,
) -> Result<()> {
    let offers = |protocol: &[u8]| hello.protocols.iter().any(|offered| offered == protocol);
    let name = target
        .name
        .clone()
        .context("the connection has no server name")?;
    let provider = Provider::of_host(&name);
    let is_open_relay = provider.is_some() && !shared.has_allowlist;
    let private_ca = shared.private_ca(&target);
    let clients = match &private_ca {
        Some(certificates) => Arc::new(ClientConfigs::with_private_ca(certificates)?),
        None => shared.clients.clone(),
    };
    let _ = allowed.set(ConnectionTerms {
        target: target.clone(),
        has_secret: true,
        is_open_relay,
        private_ca,
    });
    let inspector = provider
        .filter(|_| shared.has_allowlist)
        .map(|provider| Inspector {
            provider,
            supervisor: shared.supervisor.clone(),
            memory: shared.memory.clone(),
        });
    let upstream = Arc::new(Upstream::new(
        shared.supervisor.clone(),
        target,
        Some(clients.config(offers(HTTP_2))),
    ));
    let opened = match socket {
        Some(socket) => upstream.adopt(socket).await,
        None => Err(anyhow!("the server cannot be reached")),
    };
    if offers(PROBE)
        && let Err(error) = &opened
    {
        let reply = if is_untrusted(error) {
            &UNTRUSTED_ALERT[..]
        } else {
            &[]
        };
        return reply_and_close(guest, reply).await;
    }
    let opened = opened.ok();
    // Use the same HTTP version as the server, so that nothing has to be translated.
    let is_http_2 = opened == Some(true);
    let upstream = match opened {
        Some(_) => upstream,
        None => Arc::new(Upstream::new(
            shared.supervisor.clone(),
            upstream.target.clone(),
            Some(clients.config(false)),
        )),
    };
    let config = shared
        .authority
        .config(&name, is_http_2)
        .context("the proxy has no certificate for that name")?;
    let guest = timeout(
        HANDSHAKE_TIMEOUT,
        TlsAcceptor::from(config).accept(read_ahead(guest)),
    )
    .await??;
    let supervisor = shared.supervisor.clone();
    let held = upstream.clone();
    let held_inspector = inspector.clone();
    let respond = move |request, upgrades| {
        let supervisor = supervisor.clone();
        let upstream = held.clone();
        let inspector = held_inspector.clone();
        async move {
            forward_with_secret(
                request,
                &supervisor,
                &upstream,
                inspector.as_ref(),
                &upgrades,
            )
            .await
        }
    };
    serve_http(guest, is_http_2, inspector, respond).await?;
    upstream.close().await;
    Ok(())
}

async fn is_allowed_without_secret(
    supervisor: &SupervisorClient,
    target: &ProxyTarget,
) -> Result<bool> {
    let (answer, _) = supervisor.query(ProxyQuery::Check(target.clone())).await?;
    Ok(matches!(
        answer,
        SupervisorAnswer::Allowed { has_secret: false }
    ))
}

/// Connects on behalf of a guest that has not sent anything, and returns once the server sends data
/// or closes. Never returns if a connection without a server name is not allowed or fails, so the
/// caller keeps waiting for the guest.
async fn await_server(
    supervisor: &SupervisorClient,
    target: &ProxyTarget,
    server: &mut Option<ResettingSocket>,
) -> Result<()> {
    tokio::time::sleep(SERVER_FIRST_DELAY).await;
    if is_allowed_without_secret(supervisor, target).await?
        && let (SupervisorAnswer::Allowed { has_secret: false }, Some(socket)) = supervisor
            .query(ProxyQuery::Connect(target.clone()))
            .await?
    {
        return Ok(server.insert(socket).await_input().await?);
    }
    std::future::pending().await
}

/// Waits for whichever side sends first. Returns the guest's ClientHello, if any, and the
/// connection to the server, if one was opened in the meantime. None of the guest's bytes are
/// forwarded here.
async fn read_opening(
    guest: &mut ResettingSocket,
    supervisor: &SupervisorClient,
    target: &ProxyTarget,
) -> Result<(ClientHelloInfo, Option<ResettingSocket>)> {
    let mut server = None;
    tokio::select! {
        biased;
        outcome = guest.await_input() => outcome?,
        outcome = await_server(supervisor, target, &mut server) => {
            outcome?;
            return Ok((ClientHelloInfo::default(), server));
        }
    }
    let (hello, seen) = hello::read(guest).await?;
    guest.unread = seen.into();
    Ok((hello, server))
}

async fn tls(
    mut guest: ResettingSocket,
    mut target: ProxyTarget,
    shared: watch::Receiver<Arc<ProxyConfig>>,
    allowed: Allowed,
) -> Result<()> {
    let latest = || shared.borrow().clone();
    let supervisor = latest().supervisor.clone();
    let limit = if latest().checks_names {
        HANDSHAKE_TIMEOUT
    } else {
        IDLE_TIMEOUT
    };
    let Ok(opening) = timeout(limit, read_opening(&mut guest, &supervisor, &target)).await else {
        // The connection is never forwarded, because a ClientHello for a secret's host could still
        // follow. The connect query only makes the supervisor log a refusal.
        if !is_allowed_without_secret(&supervisor, &target).await? {
            supervisor.query(ProxyQuery::Connect(target)).await?;
        }
        bail!("no ClientHello arrived in time");
    };
    let (hello, early) = opening?;
    target.name.clone_from(&hello.name);
    let early_target = ProxyTarget {
        server: early.as_ref().and_then(ResettingSocket::peer),
        ..target.clone()
    };
    let (answer, socket) =
        if early.is_some() && is_allowed_without_secret(&supervisor, &early_target).await? {
            (SupervisorAnswer::Allowed { has_secret: false }, early)
        } else {
            drop(early);
            supervisor
                .query(ProxyQuery::Connect(target.clone()))
                .await?
        };
    target.server = socket.as_ref().and_then(ResettingSocket::peer);
    match (answer, socket) {
        (
            SupervisorAnswer::Allowed { has_secret: true }
            | SupervisorAnswer::Failed {
                has_secret: true, ..
            },
            socket,
        ) => terminate_tls(guest, target, &hello, socket, &latest(), allowed).await,
        (SupervisorAnswer::Allowed { .. }, Some(mut server)) => {
            let _ = allowed.set(ConnectionTerms::without_secret(target));
            Ok(
                copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER_SIZE, BUFFER_SIZE)
                    .await
                    .map(drop)?,
            )
        }
        (SupervisorAnswer::Refused(_), _) => reply_and_close(guest, &REFUSAL_ALERT).await,
        _ => bail!("the server cannot be reached"),
    }
}

/// Returns once a policy change no longer allows the connection on its current terms.
async fn await_revocation(
    mut shared: watch::Receiver<Arc<ProxyConfig>>,
    allowed: &Allowed,
) -> Result<()> {
    loop {
        shared.changed().await?;
        // Wait for the terms, because a query in flight may still be answered under the old policy.
        let terms = allowed.wait().await.clone();
        let current = shared.borrow_and_update().clone();
        if (terms.is_open_relay && current.has_allowlist)
            || terms.private_ca != current.private_ca(&terms.target)
        {
            return Ok(());
        }
        let (answer, _) = current
            .supervisor
            .query(ProxyQuery::Check(terms.target))
            .await?;
        if !matches!(answer, SupervisorAnswer::Allowed { has_secret } if has_secret == terms.has_secret)
        {
            return Ok(());
        }
    }
}

/// Returns whether the error calls for a FIN rather than a reset: the connection was idle for too
/// long, or a peer sent a FIN without TLS's close_notify, which the guest then sees in the same
/// way.
fn is_orderly(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.downcast_ref().is_some_and(hyper::Error::is_timeout)
            || cause
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::UnexpectedEof)
    })
}

/// Serves a connection that the guest opened to `original`.
pub async fn serve(
    guest: TcpStream,
    original: SocketAddrV4,
    mut shared: watch::Receiver<Arc<ProxyConfig>>,
) -> Result<()> {
    let current = shared.borrow_and_update().clone();
    let supervisor = current.supervisor.clone();
    let mut guest = ResettingSocket::new(guest)?;
    let (keep_open, mut kept) = oneshot::channel();
    guest.on_drop = Some(Box::new(move |guest| {
        supervisor.report_nonblocking(ProxyMessage::Carried {
            sent: guest.bytes_read,
            received: guest.bytes_written,
        });
        // hyper drops the socket before it returns the error that decides how to close the
        // connection.
        let _ = keep_open.send(guest.duplicate());
    }));
    let target = ProxyTarget {
        name: None,
        original,
        server: None,
    };
    let allowed = Allowed::default();
    let carry = async {
        if original.port() == 80 {
            plain_http(guest, target, current, allowed.clone()).await
        } else {
            tls(guest, target, shared.clone(), allowed.clone()).await
        }
    };
    let outcome = tokio::select! {
        outcome = carry => outcome,
        outcome = await_revocation(shared.clone(), &allowed) => outcome,
    };
    if outcome.as_ref().is_err_and(is_orderly) {
        net::close_gracefully(kept.try_recv()??)?;
    }
    outcome
}

/// Serves a connection that the container's nftables table has redirected to the proxy.
pub async fn serve_redirected(
    guest: TcpStream,
    shared: watch::Receiver<Arc<ProxyConfig>>,
) -> Result<()> {
    let original = net::original_destination(&guest)?;
    // A direct connection to the proxy's port was not redirected, so it has no real destination.
    if guest.local_addr()? == original.into() {
        return Ok(());
    }
    serve(guest, original, shared).await
}
