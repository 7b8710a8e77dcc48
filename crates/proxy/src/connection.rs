//! Handles one connection from the guest.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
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

use crate::body::{Direction, Stream, counted};
use crate::exchange::{Upgrade, forward, with_secret};
use crate::hello::{self, Hello};
use crate::refusal::Refusal;
use crate::relay::buffer::MemoryBudget;
use crate::relay::provider::Provider;
use crate::relay::{Inspector, websocket};
use crate::rules;
use crate::socket::{Socket, close_gracefully};
use crate::supervisor::Keeper;
use crate::tls::{Authority, Clients, HTTP_2, PROBE, read_ahead};
use crate::upstream::{
    BUFFER, CONNECTION_WINDOW, HANDSHAKE, STREAM_WINDOW, Upstream, is_untrusted,
};
use agentguard_proxy_protocol::{Answer, Question, REFUSAL_ALERT, Report, Target, UNTRUSTED_ALERT};

/// How long the guest may stay silent before the proxy connects to the server, in case the protocol
/// has the server send first.
const SERVER_FIRST_DELAY: Duration = Duration::from_secs(1);
/// The timeout for the next request's headers, and for a ClientHello when names are not checked.
const IDLE: Duration = Duration::from_secs(300);
const MAX_STREAMS: u32 = 256;

/// The configuration shared by all connections, as of the supervisor's last setup message.
pub struct Shared {
    pub keeper: Arc<Keeper>,
    pub clients: Arc<Clients>,
    pub authority: Authority,
    pub checks_names: bool,
    pub has_allowlist: bool,
    pub memory: MemoryBudget,
}

/// The terms on which a connection was allowed. They are checked again when the policy changes.
#[derive(Clone)]
struct Terms {
    target: Target,
    has_secret: bool,
    /// Whether the connection goes to a model API without inspection, which is not permitted under
    /// an allowlist.
    is_open_relay: bool,
}

impl Terms {
    fn without_secret(target: Target) -> Self {
        Self {
            target,
            has_secret: false,
            is_open_relay: false,
        }
    }
}

type Allowed = Arc<SetOnce<Terms>>;

async fn speak_http<F>(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_http_2: bool,
    inspector: Option<Inspector>,
    respond: impl Fn(Request<Incoming>, mpsc::Sender<Upgrade>) -> F + Send + 'static,
) -> Result<()>
where
    F: Future<Output = Response<Stream>> + Send + 'static,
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
            .max_header_list_size(BUFFER as u32)
            .max_send_buf_size(BUFFER)
            .auto_date_header(false);
        return Ok(builder
            .serve_connection(TokioIo::new(guest), service)
            .await?);
    }
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .max_buf_size(BUFFER)
        .preserve_header_case(true)
        .auto_date_header(false);
    builder
        .serve_connection(TokioIo::new(guest), service)
        .with_upgrades()
        .await?;
    if let Ok(Upgrade {
        guest,
        server,
        line,
    }) = upgraded.try_recv()
    {
        let guest = TokioIo::new(timeout(HANDSHAKE, guest).await??);
        let server = TokioIo::new(timeout(HANDSHAKE, server).await??);
        let mut guest = counted(guest, line.clone(), Direction::Sent);
        let mut server = counted(server, line.clone(), Direction::Received);
        match inspector {
            Some(inspector) => websocket::relay(&inspector, guest, server, line.as_deref()).await?,
            None => _ = tokio::io::copy_bidirectional(&mut guest, &mut server).await?,
        }
    }
    Ok(())
}

/// Serves plain HTTP. The first request's `Host` header selects the server, and every later request
/// must name the same host.
async fn plain_http(
    guest: Socket,
    target: Target,
    shared: Arc<Shared>,
    allowed: Allowed,
) -> Result<()> {
    let upstream = Arc::new(OnceCell::new());
    let held = upstream.clone();
    let respond = move |request: Request<Incoming>, upgrades| {
        let target = Target {
            name: rules::host(request.uri(), request.headers()).filter(|name| name.len() <= 253),
            ..target.clone()
        };
        let supervisor = shared.keeper.clone();
        let upstream = held.clone();
        let allowed = allowed.clone();
        let connect = async move {
            match supervisor
                .ask(Question::Connect(target.clone()))
                .await
                .map_err(Refusal::bad_gateway)?
            {
                (Answer::Allowed { has_secret: false }, Some(socket)) => {
                    let target = Target {
                        server: socket.peer(),
                        ..target
                    };
                    let _ = allowed.set(Terms::without_secret(target.clone()));
                    let upstream = Upstream::new(supervisor, target, None);
                    upstream.adopt(socket).await.map_err(Refusal::bad_gateway)?;
                    Ok(upstream)
                }
                (Answer::Refused(reason), _) => Err(Refusal::forbidden(format!(
                    "this connection is refused: {reason}"
                ))),
                (Answer::Failed { why, .. }, _) => Err(Refusal::bad_gateway(why)),
                _ => Err(Refusal::bad_gateway(
                    "the node did not provide a connection",
                )),
            }
        };
        async move {
            let forwarded = async {
                let upstream = upstream.get_or_try_init(|| connect).await?;
                forward(
                    request.map(|body| Stream::new(Bytes::new(), Some(body))),
                    upstream,
                    &upgrades,
                    None,
                )
                .await
            };
            forwarded.await.unwrap_or_else(Refusal::response)
        }
    };
    speak_http(guest, false, None, respond).await?;
    if let Some(upstream) = upstream.get() {
        upstream.close().await;
    }
    Ok(())
}

/// Sends a final reply, and closes the connection.
async fn reply_and_close(mut guest: Socket, reply: &[u8]) -> Result<()> {
    timeout(HANDSHAKE, guest.write_all(reply)).await??;
    Ok(guest.shutdown().await?)
}

/// Terminates TLS for a host that has a secret. If the server is unreachable or its certificate is
/// untrusted, each request gets an error response with the reason.
async fn end_tls(
    guest: Socket,
    target: Target,
    hello: &Hello,
    socket: Option<Socket>,
    shared: &Shared,
    allowed: Allowed,
) -> Result<()> {
    let offers = |protocol: &[u8]| hello.protocols.iter().any(|offered| offered == protocol);
    let name = target
        .name
        .clone()
        .context("the connection has no server name")?;
    let provider = Provider::of_host(&name);
    let is_open_relay = provider.is_some() && !shared.has_allowlist;
    let _ = allowed.set(Terms {
        target: target.clone(),
        has_secret: true,
        is_open_relay,
    });
    let inspector = provider
        .filter(|_| shared.has_allowlist)
        .map(|provider| Inspector {
            provider,
            keeper: shared.keeper.clone(),
            memory: shared.memory.clone(),
        });
    let upstream = Arc::new(Upstream::new(
        shared.keeper.clone(),
        target,
        Some(shared.clients.config(offers(HTTP_2))),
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
            shared.keeper.clone(),
            upstream.target.clone(),
            Some(shared.clients.config(false)),
        )),
    };
    let config = shared
        .authority
        .config(&name, is_http_2)
        .context("the proxy has no certificate for that name")?;
    let guest = timeout(
        HANDSHAKE,
        TlsAcceptor::from(config).accept(read_ahead(guest)),
    )
    .await??;
    let supervisor = shared.keeper.clone();
    let held = upstream.clone();
    let held_inspector = inspector.clone();
    let respond = move |request, upgrades| {
        let supervisor = supervisor.clone();
        let upstream = held.clone();
        let inspector = held_inspector.clone();
        async move {
            with_secret(
                request,
                &supervisor,
                &upstream,
                inspector.as_ref(),
                &upgrades,
            )
            .await
        }
    };
    speak_http(guest, is_http_2, inspector, respond).await?;
    upstream.close().await;
    Ok(())
}

async fn is_allowed_without_secret(supervisor: &Keeper, target: &Target) -> Result<bool> {
    let (answer, _) = supervisor.ask(Question::Check(target.clone())).await?;
    Ok(matches!(answer, Answer::Allowed { has_secret: false }))
}

/// Connects on behalf of a silent guest, and returns once the server sends data or closes. Never
/// returns if a connection without a name is not allowed or fails, so the caller keeps waiting for
/// the guest.
async fn await_server(
    supervisor: &Keeper,
    target: &Target,
    server: &mut Option<Socket>,
) -> Result<()> {
    tokio::time::sleep(SERVER_FIRST_DELAY).await;
    if is_allowed_without_secret(supervisor, target).await?
        && let (Answer::Allowed { has_secret: false }, Some(socket)) =
            supervisor.ask(Question::Connect(target.clone())).await?
    {
        return Ok(server.insert(socket).await_input().await?);
    }
    std::future::pending().await
}

/// Waits for whichever side sends first. Returns the guest's ClientHello, if any, and the
/// connection to the server, if one was opened in the meantime. None of the guest's bytes are
/// forwarded here.
async fn read_opening(
    guest: &mut Socket,
    supervisor: &Keeper,
    target: &Target,
) -> Result<(Hello, Option<Socket>)> {
    let mut server = None;
    tokio::select! {
        biased;
        outcome = guest.await_input() => outcome?,
        outcome = await_server(supervisor, target, &mut server) => {
            outcome?;
            return Ok((Hello::default(), server));
        }
    }
    let (hello, seen) = hello::read(guest).await?;
    guest.unread = seen.into();
    Ok((hello, server))
}

async fn tls(
    mut guest: Socket,
    mut target: Target,
    shared: watch::Receiver<Arc<Shared>>,
    allowed: Allowed,
) -> Result<()> {
    let latest = || shared.borrow().clone();
    let supervisor = latest().keeper.clone();
    let limit = if latest().checks_names {
        HANDSHAKE
    } else {
        IDLE
    };
    let Ok(opening) = timeout(limit, read_opening(&mut guest, &supervisor, &target)).await else {
        // The connection is never forwarded, because a ClientHello for a secret's host could still
        // follow. The connect query only makes the supervisor log a refusal.
        if !is_allowed_without_secret(&supervisor, &target).await? {
            supervisor.ask(Question::Connect(target)).await?;
        }
        bail!("no ClientHello arrived in time");
    };
    let (hello, early) = opening?;
    target.name.clone_from(&hello.name);
    let early_target = Target {
        server: early.as_ref().and_then(Socket::peer),
        ..target.clone()
    };
    let (answer, socket) =
        if early.is_some() && is_allowed_without_secret(&supervisor, &early_target).await? {
            (Answer::Allowed { has_secret: false }, early)
        } else {
            drop(early);
            supervisor.ask(Question::Connect(target.clone())).await?
        };
    target.server = socket.as_ref().and_then(Socket::peer);
    match (answer, socket) {
        (
            Answer::Allowed { has_secret: true }
            | Answer::Failed {
                has_secret: true, ..
            },
            socket,
        ) => end_tls(guest, target, &hello, socket, &latest(), allowed).await,
        (Answer::Allowed { .. }, Some(mut server)) => {
            let _ = allowed.set(Terms::without_secret(target));
            Ok(
                copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER, BUFFER)
                    .await
                    .map(drop)?,
            )
        }
        (Answer::Refused(_), _) => reply_and_close(guest, &REFUSAL_ALERT).await,
        _ => bail!("the server cannot be reached"),
    }
}

/// Returns once a policy change no longer allows the connection on its current terms.
async fn await_revocation(
    mut shared: watch::Receiver<Arc<Shared>>,
    allowed: &Allowed,
) -> Result<()> {
    loop {
        shared.changed().await?;
        // Wait for the terms, because a query in flight may still be answered under the old policy.
        let terms = allowed.wait().await.clone();
        let current = shared.borrow_and_update().clone();
        if terms.is_open_relay && current.has_allowlist {
            return Ok(());
        }
        let (answer, _) = current.keeper.ask(Question::Check(terms.target)).await?;
        if !matches!(answer, Answer::Allowed { has_secret } if has_secret == terms.has_secret) {
            return Ok(());
        }
    }
}

/// Returns whether the error calls for a FIN rather than a reset: the connection was idle for too long,
/// or a peer sent a FIN without TLS's close_notify, which the guest then sees in the same way.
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
    mut shared: watch::Receiver<Arc<Shared>>,
) -> Result<()> {
    let current = shared.borrow_and_update().clone();
    let supervisor = current.keeper.clone();
    let mut guest = Socket::new(guest)?;
    let (keep_open, mut kept) = oneshot::channel();
    guest.on_drop = Some(Box::new(move |guest| {
        supervisor.tell_later(Report::Carried {
            sent: guest.bytes_read,
            received: guest.bytes_written,
        });
        // hyper drops the socket before it returns the error that decides how to close the connection.
        let _ = keep_open.send(guest.duplicate());
    }));
    let target = Target {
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
        close_gracefully(kept.try_recv()??)?;
    }
    outcome
}

/// Serves a connection that the container's nftables table has redirected to the proxy.
pub async fn serve_redirected(
    guest: TcpStream,
    shared: watch::Receiver<Arc<Shared>>,
) -> Result<()> {
    let original = rustix::net::sockopt::ip_original_dst(&guest)?;
    // A direct connection to the proxy's port was not redirected, so it has no real destination.
    if guest.local_addr()? == original.into() {
        return Ok(());
    }
    serve(guest, original, shared).await
}
