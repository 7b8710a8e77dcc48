//! The messages between a container's proxy and its keeper. Both programs compile this file.
//!
//! The proxy reads the guest's bytes, and has no privilege. The keeper decides every connection, and makes it.

use std::net::{IpAddr, SocketAddrV4};

use serde::{Deserialize, Serialize};

/// Per container. More wait until one has closed.
pub const MAX_CONNECTIONS: usize = 512;
/// A TLS alert, `access_denied`.
pub const REFUSAL_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
/// `unknown_ca`. It tells `verify` that the node does not trust the server.
pub const UNTRUSTED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 48];

/// One kind of request that a secret serves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// Empty for any.
    pub methods: Vec<String>,
    /// A `*` matches within one segment, but at the very end it matches the rest of the path.
    pub path: String,
}

/// Each entry is a pattern. A `*` matches within one segment, except at the very end of a branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitAccess {
    pub repositories: Vec<String>,
    /// Those that may be pushed to. None for every ref.
    pub branches: Option<Vec<String>>,
}

impl GitAccess {
    pub fn may_push(&self) -> bool {
        self.branches
            .as_ref()
            .is_none_or(|branches| !branches.is_empty())
    }
}

/// One secret, as far as it concerns one host. It has no `Debug`, which could print the value.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub secret: String,
    pub header: String,
    pub value: String,
    pub rules: Vec<Rule>,
    pub git: Option<GitAccess>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    /// From its ClientHello or its `Host`.
    pub name: Option<String>,
    /// Where the guest sent it.
    pub original: SocketAddrV4,
    /// Where the keeper has connected it.
    pub server: Option<IpAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// The answer comes with the connected socket.
    Connect(Target),
    /// Whether a connection may stay open.
    Check(Target),
    Grants(Target),
    /// Whether a model API may contact these hosts for the container. Each is `NAME:PORT` or `*.NAME:PORT`.
    Relay(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// `has_secret` says that the proxy is to end its TLS.
    Allowed {
        has_secret: bool,
    },
    Refused(String),
    Failed {
        why: String,
        has_secret: bool,
    },
    Grants(Vec<Grant>),
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// In PEM. The proxy makes one if there is none.
    pub authority_key: Option<String>,
    /// The names that have a secret.
    pub names: Vec<String>,
    /// Whether a connection has to name its host.
    pub checks_names: bool,
    /// Whether requests to the model APIs are inspected for the hosts that they name.
    pub has_allowlist: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first one comes with the listening socket. After a later one, each connection is checked again.
    Setup(Setup),
    Answer(u64, Answer),
}

/// The token counts in a model API's responses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    /// This includes the tokens that were read from a cache or written to it.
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

/// One line of the log. The guest chose its texts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub method: String,
    pub host: String,
    /// Without its query.
    pub path: String,
    /// 0 if the guest left before there was one.
    pub status: u16,
    /// The bytes of the two bodies.
    pub sent: u64,
    pub received: u64,
    /// Why the proxy did not pass it on.
    pub refused: Option<String>,
    /// Whether the proxy added the secret. The request may have failed after that.
    #[serde(default)]
    pub used_secret: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
}

impl Request {
    /// As opposed to one that failed on its way.
    #[allow(dead_code, reason = "only the keeper uses it")]
    pub fn is_denied(&self) -> bool {
        self.refused.is_some() && ![502, 503].contains(&self.status)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Question(u64, Question),
    /// The answer to a setup, in PEM. There is no certificate while there is no secret.
    Authority {
        key: String,
        certificate: Option<String>,
    },
    Request(Request),
    /// The bytes of a connection that has closed.
    Carried {
        sent: u64,
        received: u64,
    },
}
