//! The messages between a container's proxy and its supervisor. This file is compiled into both
//! programs.
//!
//! The proxy parses the guest's traffic and runs unprivileged. The supervisor authorizes and opens
//! every upstream connection.

pub mod subscription;

use std::net::{IpAddr, SocketAddrV4};

use serde::{Deserialize, Serialize};

/// The maximum number of connections per container. Further connections wait until one closes.
pub const MAX_CONNECTIONS: usize = 512;
/// The TLS alert `access_denied`.
pub const REFUSAL_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
/// The TLS alert `unknown_ca`, which tells `verify` that the node does not trust the server.
pub const UNTRUSTED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 48];

/// A pattern for the requests that a secret applies to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestRule {
    /// The allowed HTTP methods. Empty means any method.
    pub methods: Vec<String>,
    /// The path pattern. A `*` matches within one segment, except that a trailing `*` matches the
    /// rest of the path.
    pub path: String,
}

/// The repositories and branches that a git secret may access. Each entry is a pattern in which `*`
/// matches within one segment, except at the end of a branch pattern.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitAccess {
    pub repositories: Vec<String>,
    /// The branches that may be pushed to. `None` allows every ref.
    pub branches: Option<Vec<String>>,
}

impl GitAccess {
    pub fn may_push(&self) -> bool {
        self.branches
            .as_ref()
            .is_none_or(|branches| !branches.is_empty())
    }
}

/// A secret's value and rules for one host. It does not implement `Debug`, which could print the
/// value.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub secret: String,
    pub header: String,
    pub value: String,
    pub rules: Vec<RequestRule>,
    pub git: Option<GitAccess>,
}

/// The destination of a proxied connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProxyTarget {
    /// The host name from the TLS ClientHello or the `Host` header.
    pub name: Option<String>,
    /// The original destination of the guest's connection.
    pub original: SocketAddrV4,
    /// The address that the supervisor connected to.
    pub server: Option<IpAddr>,
}

/// A query from the proxy to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum ProxyQuery {
    /// Asks for an upstream connection. The connected socket is passed with the answer.
    Connect(ProxyTarget),
    /// Asks whether a connection may stay open.
    Check(ProxyTarget),
    Grants(ProxyTarget),
    /// Asks whether a model API may contact these hosts on the container's behalf. Each is
    /// `NAME:PORT` or `*.NAME:PORT`.
    Relay(Vec<String>),
}

/// The supervisor's answer to a [`ProxyQuery`].
#[derive(Serialize, Deserialize)]
pub enum SupervisorAnswer {
    /// The connection is allowed. If `has_secret` is set, the proxy must terminate TLS.
    Allowed {
        has_secret: bool,
    },
    Refused(String),
    Failed {
        why: String,
        has_secret: bool,
    },
    Grants(HostAccess),
}

/// What a container may send to a host that has a secret.
#[derive(Default, Serialize, Deserialize)]
pub struct HostAccess {
    pub grants: Vec<Grant>,
    /// Whether the policy would allow the host without the secret.
    pub allows_anonymous: bool,
}

/// The certificates that replace the node's trusted CAs for some servers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrivateCa {
    /// The name and port of each server.
    pub servers: Vec<(String, u16)>,
    /// The certificates, in PEM format.
    pub certificates: String,
}

/// The configuration that the supervisor sends to the proxy.
#[derive(Serialize, Deserialize)]
pub struct ProxySetup {
    /// The CA's private key in PEM format. The proxy generates one if this is `None`.
    pub authority_key: Option<String>,
    /// The names that have a secret.
    pub names: Vec<String>,
    pub private_cas: Vec<PrivateCa>,
    /// Whether every connection must name its host.
    pub checks_names: bool,
    /// Whether requests to the model APIs are inspected for the hosts that they name.
    pub has_allowlist: bool,
}

/// A message from the supervisor to the proxy.
#[derive(Serialize, Deserialize)]
pub enum SupervisorMessage {
    /// Configures the proxy. The listening socket is passed with the first setup message; each
    /// later one makes the proxy recheck all connections.
    Setup(ProxySetup),
    Answer(u64, SupervisorAnswer),
}

/// The token counts in a model API's responses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    /// The input tokens, including those read from or written to a cache.
    pub input: u64,
    pub cached_input: u64,
    pub output: u64,
}

impl Tokens {
    pub fn plus(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            cached_input: self.cached_input.saturating_add(other.cached_input),
            output: self.output.saturating_add(other.output),
        }
    }
}

/// The log entry for one HTTP request. The strings are controlled by the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedRequest {
    pub method: String,
    pub host: String,
    /// The path, without the query string.
    pub path: String,
    /// The HTTP status, or 0 if the guest disconnected before a response arrived.
    pub status: u16,
    /// The sizes of the request and response bodies, in bytes.
    pub sent: u64,
    pub received: u64,
    /// The reason why the proxy did not forward the request.
    pub refused: Option<String>,
    /// Whether the proxy added the secret. The request may have failed after that.
    #[serde(default)]
    pub used_secret: bool,
    /// Whether the proxy forwarded the request without credentials, because no secret applied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub anonymous: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
}

impl LoggedRequest {
    /// Returns whether the proxy denied the request, as opposed to failing to deliver it.
    #[allow(dead_code, reason = "only the supervisor uses it")]
    pub fn is_denied(&self) -> bool {
        self.refused.is_some() && ![502, 503].contains(&self.status)
    }
}

/// A message from the proxy to the supervisor.
#[derive(Serialize, Deserialize)]
pub enum ProxyMessage {
    Question(u64, ProxyQuery),
    /// The reply to a setup message: the CA's key and certificate in PEM format. There is no
    /// certificate unless the container has a secret.
    Authority {
        key: String,
        certificate: Option<String>,
    },
    Request(LoggedRequest),
    /// The byte counts of a closed connection.
    Carried {
        sent: u64,
        received: u64,
    },
}
