//! Runs the proxy with a mock supervisor. Each test plays both the guest and the server.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, Interest};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::body::ProxyBody;
use crate::connection::{self, ProxyConfig};
use crate::supervisor::{SupervisorClient, as_io};
use crate::tls::{CertificateAuthority, ClientConfigs};
use agentguard_proxy_protocol::{
    self, Grant, HostAccess, ProxyMessage, ProxyQuery, RequestRule, SupervisorAnswer,
    SupervisorMessage,
};
use agentguard_sys::channel::{Channel, MAX_MESSAGE};

/// The only host that has a secret.
pub const API: &str = "api.openai.com";
pub const KEY: &str = "made-up-key";

/// The mock supervisor's policy, and the reports that it has received.
#[derive(Default)]
pub struct SupervisorState {
    pub is_revoked: bool,
    /// Replaces the default grant, which applies to every request.
    pub grants: Option<Vec<Grant>>,
    pub allows_anonymous: bool,
    pub log: Vec<agentguard_proxy_protocol::LoggedRequest>,
}

pub struct Proxy {
    pub supervisor: Arc<Mutex<SupervisorState>>,
    /// Aborting these tasks stops the proxy.
    pub connections: JoinSet<anyhow::Result<()>>,
    shared: watch::Sender<Arc<ProxyConfig>>,
    server: TcpListener,
}

pub fn grant(header: &str, value: &str, path: &str) -> Grant {
    Grant {
        secret: "openai".into(),
        header: header.into(),
        value: value.into(),
        rules: vec![RequestRule {
            methods: Vec::new(),
            path: path.into(),
        }],
        git: None,
    }
}

fn answer(question: &ProxyQuery, state: &SupervisorState) -> SupervisorAnswer {
    match question {
        _ if state.is_revoked => SupervisorAnswer::Refused("revoked".into()),
        ProxyQuery::Connect(target) | ProxyQuery::Check(target) => SupervisorAnswer::Allowed {
            has_secret: target.name.as_deref() == Some(API),
        },
        ProxyQuery::Grants(_) => SupervisorAnswer::Grants(HostAccess {
            grants: state
                .grants
                .clone()
                .unwrap_or(vec![grant("authorization", KEY, "/*")]),
            allows_anonymous: state.allows_anonymous,
        }),
        ProxyQuery::Relay(hosts) if hosts == &["allowed.example:443"] => {
            SupervisorAnswer::Allowed { has_secret: false }
        }
        ProxyQuery::Relay(hosts) => SupervisorAnswer::Refused(format!("not {}", hosts.join(" "))),
    }
}

async fn mock_supervisor(
    channel: Channel,
    server: std::net::SocketAddr,
    state: Arc<Mutex<SupervisorState>>,
) {
    channel.set_nonblocking(true).unwrap();
    let readiness = UnixStream::from_std(channel.0.try_clone().unwrap().into()).unwrap();
    let mut buffer = vec![0; MAX_MESSAGE];
    while let Ok((report, _)) = readiness
        .async_io(Interest::READABLE, || as_io(channel.receive(&mut buffer)))
        .await
    {
        match report {
            ProxyMessage::Question(ticket, question) => {
                let answer = answer(&question, &state.lock().unwrap());
                let socket = matches!(
                    (&question, &answer),
                    (ProxyQuery::Connect(_), SupervisorAnswer::Allowed { .. })
                )
                .then(|| std::net::TcpStream::connect(server).unwrap());
                let sockets: Vec<_> = socket.iter().map(AsFd::as_fd).collect();
                channel
                    .send(&SupervisorMessage::Answer(ticket, answer), &sockets)
                    .unwrap();
            }
            ProxyMessage::Request(request) => state.lock().unwrap().log.push(request),
            _ => {}
        }
    }
}

/// Builds the proxy's configuration. One CA signs for both the proxy and the mock server.
fn shared(supervisor: Arc<SupervisorClient>, has_allowlist: bool) -> Arc<ProxyConfig> {
    let authority = CertificateAuthority::new(None, &[API.into()]).unwrap();
    let root =
        CertificateDer::from_pem_slice(authority.certificate.as_ref().unwrap().as_bytes()).unwrap();
    let clients = Arc::new(ClientConfigs::with_roots([root]).unwrap());
    let memory = Default::default();
    Arc::new(ProxyConfig {
        supervisor,
        clients,
        private_cas: Vec::new(),
        authority,
        checks_names: false,
        has_allowlist,
        memory,
    })
}

impl Proxy {
    pub async fn start(has_allowlist: bool) -> Self {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (supervisor_end, proxy_end) = Channel::pair(Duration::from_secs(5)).unwrap();
        let state = Arc::new(Mutex::default());
        tokio::spawn(mock_supervisor(
            supervisor_end,
            server.local_addr().unwrap(),
            Arc::clone(&state),
        ));
        let (supervisor, _) = SupervisorClient::start(proxy_end).unwrap();
        let shared = watch::Sender::new(shared(supervisor, has_allowlist));
        Self {
            supervisor: state,
            connections: JoinSet::new(),
            shared,
            server,
        }
    }

    /// Applies a changed policy.
    pub fn set_up(&self, has_allowlist: bool) {
        self.shared
            .send_modify(|current| *current = shared(current.supervisor.clone(), has_allowlist));
    }

    /// Returns the guest's end of a connection that it has opened to this port.
    pub async fn connect(&mut self, port: u16) -> TcpStream {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let guest = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let original = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 1), port);
        let (redirected, _) = listener.accept().await.unwrap();
        self.connections.spawn(connection::serve(
            redirected,
            original,
            self.shared.subscribe(),
        ));
        guest
    }

    /// Returns the server's end of the proxy's next connection.
    pub async fn accept(&self) -> TcpStream {
        self.server.accept().await.unwrap().0
    }

    /// Completes the TLS handshakes on both sides of a connection to [`API`].
    pub async fn handshake(&self, guest: TcpStream, is_http_2: bool) -> TlsPair {
        let shared = self.shared.borrow().clone();
        let guest = TlsConnector::from(shared.clients.config(is_http_2))
            .connect(API.try_into().unwrap(), guest);
        let acceptor = TlsAcceptor::from(shared.authority.config(API, is_http_2).unwrap());
        let (guest, server) =
            tokio::join!(guest, async { acceptor.accept(self.accept().await).await });
        (guest.unwrap(), server.unwrap())
    }

    pub async fn connect_tls(&mut self, is_http_2: bool) -> TlsPair {
        let guest = self.connect(443).await;
        self.handshake(guest, is_http_2).await
    }

    /// Waits for the first logged request.
    pub async fn logged(&self) -> agentguard_proxy_protocol::LoggedRequest {
        loop {
            if let Some(request) = self.supervisor.lock().unwrap().log.first() {
                return request.clone();
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

pub type TlsPair = (client::TlsStream<TcpStream>, server::TlsStream<TcpStream>);

/// Runs a test, and fails it instead of hanging.
pub fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        tokio::time::timeout(Duration::from_secs(900), test)
            .await
            .unwrap()
    });
}

/// Reads up to and including `end`.
pub async fn read_through(reader: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut seen = Vec::new();
    while !seen.ends_with(end.as_bytes()) {
        seen.push(reader.read_u8().await.unwrap());
    }
    String::from_utf8_lossy(&seen).into()
}

pub fn reset(socket: TcpStream) {
    agentguard_sys::net::reset_on_close(&socket).unwrap();
}

/// Returns how the stream ends: `None` for a clean end, or the kind of the error.
pub async fn ending(reader: &mut (impl AsyncRead + Unpin)) -> Option<std::io::ErrorKind> {
    reader
        .read_to_end(&mut Vec::new())
        .await
        .err()
        .map(|error| error.kind())
}

pub async fn send_http_2(
    guest: client::TlsStream<TcpStream>,
    request: Request<ProxyBody>,
) -> Response<Incoming> {
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(guest));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    sender.send_request(request).await.unwrap()
}
