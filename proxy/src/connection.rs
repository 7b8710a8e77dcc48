//! One connection of the guest's, from its first byte to its last.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, SetOnce, mpsc, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::body::{Direction, Stream, counted};
use crate::exchange::{Refusal, Upgrade, forward, with_secret};
use crate::hello::{self, Hello};
use crate::keeper::Keeper;
use crate::messages::{Answer, Question, REFUSAL_ALERT, Target, UNTRUSTED_ALERT};
use crate::meter::{Metered, tune};
use crate::rules;
use crate::tls::{Authority, Clients, HTTP_2, PROBE, read_ahead};
use crate::upstream::{BUFFER, CONNECTION_WINDOW, HANDSHAKE, STREAM_WINDOW, Upstream, is_untrusted};

/// Where names are not checked, the server may be the one to speak first.
const UNCHECKED_PATIENCE: Duration = Duration::from_secs(1);
/// For the head of the next request.
const IDLE: Duration = Duration::from_secs(300);
const MAX_STREAMS: u32 = 256;

/// As of the keeper's last setup.
pub struct Shared {
    pub keeper: Arc<Keeper>,
    pub clients: Arc<Clients>,
    pub authority: Authority,
    pub checks_names: bool,
}

/// What a connection was allowed as, and whether with a secret.
type Allowed = Arc<SetOnce<(Target, bool)>>;

async fn speak_http<F>(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    is_http_2: bool,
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
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(BUFFER as u32)
            .max_send_buf_size(BUFFER)
            .auto_date_header(false);
        return Ok(builder.serve_connection(TokioIo::new(guest), service).await?);
    }
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .max_buf_size(BUFFER)
        .preserve_header_case(true)
        .auto_date_header(false);
    builder.serve_connection(TokioIo::new(guest), service).with_upgrades().await?;
    if let Ok(Upgrade(guest, server, line)) = upgraded.try_recv() {
        let guest = TokioIo::new(timeout(HANDSHAKE, guest).await??);
        let server = TokioIo::new(timeout(HANDSHAKE, server).await??);
        let mut guest = counted(guest, line.clone(), Direction::Sent);
        let mut server = counted(server, line, Direction::Received);
        tokio::io::copy_bidirectional(&mut guest, &mut server).await?;
    }
    Ok(())
}

/// The first request's `Host` chooses the server, and each later one must name it too.
async fn plain_http(guest: Metered, target: Target, shared: Arc<Shared>, allowed: Allowed) -> Result<()> {
    let upstream = Arc::new(OnceCell::new());
    let held = upstream.clone();
    let respond = move |request: Request<Incoming>, upgrades| {
        let target = Target {
            name: rules::host(request.uri(), request.headers()).filter(|name| name.len() <= 253),
            ..target.clone()
        };
        let keeper = shared.keeper.clone();
        let upstream = held.clone();
        let allowed = allowed.clone();
        let connect = async move {
            let failed = |why: String| Refusal::new(StatusCode::BAD_GATEWAY, why);
            match keeper
                .ask(Question::Connect(target.clone()))
                .await
                .map_err(|error| failed(error.to_string()))?
            {
                (Answer::Allowed { has_secret: false }, Some(socket)) => {
                    let target = Target { server: socket.peer_addr().ok().map(|peer| peer.ip()), ..target };
                    let _ = allowed.set((target.clone(), false));
                    let upstream = Upstream::new(keeper, target, None);
                    upstream.adopt(socket).await.map_err(|error| failed(error.to_string()))?;
                    Ok(upstream)
                }
                (Answer::Refused(why), _) => {
                    Err(Refusal::new(StatusCode::FORBIDDEN, format!("this connection is refused: {why}")))
                }
                (Answer::Failed { why, .. }, _) => Err(failed(why)),
                _ => Err(failed("the node gave no connection".into())),
            }
        };
        async move {
            let pass_on = async {
                let upstream = upstream.get_or_try_init(|| connect).await?;
                forward(request.map(|body| Stream::new(Bytes::new(), Some(body))), upstream, &upgrades, None)
                    .await
            };
            pass_on.await.unwrap_or_else(Refusal::response)
        }
    };
    let outcome = speak_http(guest, false, respond).await;
    drop(upstream);
    outcome
}

/// Without a socket, or with a server that the node does not trust, each request is told why.
async fn end_tls(
    mut guest: Metered,
    target: Target,
    hello: &Hello,
    socket: Option<TcpStream>,
    shared: &Shared,
) -> Result<()> {
    let offers = |protocol: &[u8]| hello.protocols.iter().any(|own| own == protocol);
    let name = target.name.clone().context("it has no name")?;
    let upstream =
        Arc::new(Upstream::new(shared.keeper.clone(), target, Some(shared.clients.config(offers(HTTP_2)))));
    let opened = match socket {
        Some(socket) => upstream.adopt(socket).await,
        None => Err(anyhow!("the server cannot be reached")),
    };
    if offers(PROBE)
        && let Err(error) = &opened
    {
        let reply = if is_untrusted(error) { &UNTRUSTED_ALERT[..] } else { &[] };
        return Ok(timeout(HANDSHAKE, guest.write_all(reply)).await??);
    }
    let opened = opened.ok();
    // The guest speaks whichever version the server does, so that nothing has to be translated.
    let is_http_2 = opened == Some(true);
    let upstream = match opened {
        Some(_) => upstream,
        None => Arc::new(Upstream::new(
            shared.keeper.clone(),
            upstream.target.clone(),
            Some(shared.clients.config(false)),
        )),
    };
    let config = shared.authority.config(&name, is_http_2).context("it has no certificate for that name")?;
    let guest = timeout(HANDSHAKE, TlsAcceptor::from(config).accept(read_ahead(guest))).await??;
    let keeper = shared.keeper.clone();
    let held = upstream.clone();
    let respond = move |request, upgrades| {
        let keeper = keeper.clone();
        let upstream = held.clone();
        async move { with_secret(request, &keeper, &upstream, &upgrades).await }
    };
    speak_http(guest, is_http_2, respond).await
}

async fn tls(
    mut guest: Metered,
    mut target: Target,
    shared: watch::Receiver<Arc<Shared>>,
    allowed: Allowed,
) -> Result<()> {
    let latest = || shared.borrow().clone();
    let patience = if latest().checks_names { HANDSHAKE } else { UNCHECKED_PATIENCE };
    let (hello, seen) = hello::read(&mut guest, patience).await;
    guest.unread = seen.into();
    target.name.clone_from(&hello.name);
    let (answer, socket) = latest().keeper.ask(Question::Connect(target.clone())).await?;
    target.server = socket.as_ref().and_then(|socket| socket.peer_addr().ok()).map(|peer| peer.ip());
    match (answer, socket) {
        (Answer::Allowed { has_secret: true } | Answer::Failed { has_secret: true, .. }, socket) => {
            let _ = allowed.set((target.clone(), true));
            end_tls(guest, target, &hello, socket, &latest()).await
        }
        (Answer::Allowed { .. }, Some(mut server)) => {
            let _ = allowed.set((target, false));
            tune(&server)?;
            Ok(copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER, BUFFER).await.map(drop)?)
        }
        (Answer::Refused(_), _) => Ok(timeout(HANDSHAKE, guest.write_all(&REFUSAL_ALERT)).await??),
        _ => bail!("the server cannot be reached"),
    }
}

/// Returns once a change of the policy no longer allows the connection as it is.
async fn await_revocation(mut shared: watch::Receiver<Arc<Shared>>, allowed: &Allowed) -> Result<()> {
    loop {
        shared.changed().await?;
        // A question that is under way may still be answered under the old policy.
        let (target, had_secret) = allowed.wait().await.clone();
        let keeper = shared.borrow_and_update().keeper.clone();
        let (answer, _) = keeper.ask(Question::Check(target)).await?;
        if !matches!(answer, Answer::Allowed { has_secret } if has_secret == had_secret) {
            return Ok(());
        }
    }
}

pub async fn serve(guest: TcpStream, mut shared: watch::Receiver<Arc<Shared>>) -> Result<()> {
    let original = rustix::net::sockopt::ip_original_dst(&guest)?;
    // Whoever connects to the proxy's own port was not sent by the container's table.
    if guest.local_addr()? == original.into() {
        return Ok(());
    }
    tune(&guest)?;
    let current = shared.borrow_and_update().clone();
    let guest = Metered::new(guest, current.keeper.clone());
    let target = Target { name: None, original, server: None };
    let allowed = Allowed::default();
    let carry = async {
        if original.port() == 80 {
            plain_http(guest, target, current, allowed.clone()).await
        } else {
            tls(guest, target, shared.clone(), allowed.clone()).await
        }
    };
    tokio::select! {
        outcome = carry => outcome,
        outcome = await_revocation(shared.clone(), &allowed) => outcome,
    }
}
