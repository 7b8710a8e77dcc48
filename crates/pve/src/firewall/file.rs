//! A parsed firewall file, before its names are resolved.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::Serialize;

use super::addresses::{AddressSet, IpFamily};
use super::rule::{Action, RuleDirection, ServiceMatch};

pub const CLUSTER_FW: &str = "/etc/pve/firewall/cluster.fw";

/// The implementation of the Proxmox firewall: pve-firewall (iptables) or proxmox-firewall
/// (nftables).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Iptables,
    Nftables,
}

/// The type of a firewall file: `cluster.fw`, `host.fw` or `VMID.fw`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FirewallFileKind {
    Cluster,
    Host,
    Guest,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum FirewallSection {
    None,
    Options,
    Aliases,
    Rules,
    Set(String),
    Group(String),
}

/// A line that Proxmox skips, misinterprets or fails to load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub file: String,
    pub line: usize,
    pub text: String,
    pub reason: String,
    /// Advice on how to correct the line.
    pub fix: String,
    /// True if Proxmox may fail to load any rules at all until this line is corrected.
    pub stops_updates: bool,
}

/// An error in a line, without its location. [`Problem::at`] adds the location.
#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub reason: String,
    pub fix: String,
    pub stops_updates: bool,
}

impl Problem {
    /// Creates a problem that affects only its own line.
    pub fn skipped(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            fix: fix.into(),
            stops_updates: false,
        }
    }

    /// Creates a problem that stops Proxmox from loading any rules.
    pub fn fatal(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            stops_updates: true,
            ..Self::skipped(reason, fix)
        }
    }

    pub fn at(self, file: &str, line: &SourceLine) -> Skipped {
        let Self {
            reason,
            fix,
            stops_updates,
        } = self;
        Skipped {
            file: file.into(),
            line: line.number,
            text: excerpt(&line.text),
            reason: excerpt(&reason),
            fix: excerpt(&fix),
            stops_updates,
        }
    }
}

/// Truncates text to 200 characters for quoting in the task log. A line can be up to 1 MiB long.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct SourceLine {
    pub number: usize,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Unscoped,
    Datacenter,
    Guest,
    Sdn,
}

/// A reference to an alias or IP set, with its optional scope prefix such as `dc/`.
#[derive(Clone, Debug)]
pub(super) struct ScopedName {
    pub scope: Scope,
    pub name: String,
}

impl ScopedName {
    pub fn split(text: &str) -> Self {
        let (scope, name) = match text.split_once('/') {
            Some(("dc", name)) => (Scope::Datacenter, name),
            Some(("guest", name)) => (Scope::Guest, name),
            Some(("sdn", name)) => (Scope::Sdn, name),
            _ => (Scope::Unscoped, text),
        };
        Self {
            scope,
            name: name.into(),
        }
    }

    /// Returns whether SDN could have generated a set with this name, for a VNet or for a guest's
    /// leases.
    pub fn may_be_sdn_set(&self) -> bool {
        self.name.starts_with("guest-ipam-")
            || ["-all", "-gateway", "-dhcp"]
                .iter()
                .any(|suffix| self.name.ends_with(suffix))
    }
}

/// The network of an alias or a set entry, as written. Host bits are kept, because they can make
/// ipset fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Cidr {
    pub address: IpAddr,
    /// `None` for a prefix length that pve-firewall accepts, but that iptables and ipset misread or
    /// reject.
    pub prefix: Option<u8>,
}

impl Cidr {
    pub fn network(self) -> Option<IpNetwork> {
        IpNetwork::new(self.address, self.prefix?).ok()
    }
}

impl From<IpNetwork> for Cidr {
    fn from(network: IpNetwork) -> Self {
        Self {
            address: network.ip(),
            prefix: Some(network.prefix()),
        }
    }
}

/// The value of an IP set entry.
#[derive(Clone, Debug)]
pub(super) enum MemberValue {
    Cidr(Cidr),
    Alias(ScopedName),
}

#[derive(Clone, Debug)]
pub(super) struct IpSetMember {
    pub line: SourceLine,
    pub nomatch: bool,
    pub target: MemberValue,
}

#[derive(Clone, Debug, Default)]
pub(super) struct IpSet {
    pub header: usize,
    pub members: Vec<IpSetMember>,
}

impl IpSet {
    /// Builds the report for a set in `host.fw`. pve-firewall can end up parsing such a set and
    /// compiling rules that refer to it, but never creates the set.
    pub fn never_created(&self, name: &str, path: &str) -> Skipped {
        let line = SourceLine {
            number: self.header,
            text: format!("[IPSET {name}]"),
        };
        Problem::fatal(
            "a set in this file is never created",
            "move it to cluster.fw",
        )
        .at(path, &line)
    }
}

/// The value of `-source` or `-dest`.
#[derive(Clone, Debug)]
pub(super) enum Operand {
    Literal(IpFamily, Arc<AddressSet>),
    Alias(ScopedName),
    Set(ScopedName),
}

#[derive(Clone, Debug)]
pub(super) struct Filter {
    pub direction: RuleDirection,
    pub action: Action,
    /// The services to match, each with its address family if it is compiled for only one.
    pub services: Vec<(Option<IpFamily>, ServiceMatch)>,
    pub source: Option<Operand>,
    pub destination: Option<Operand>,
}

#[derive(Clone, Debug)]
pub(super) enum Body {
    Filter(Filter),
    Group(String),
}

/// A rule that the parser accepted. Its names are not resolved yet.
#[derive(Clone, Debug)]
pub(super) struct ParsedRule {
    /// The line without its comment.
    pub line: SourceLine,
    pub comment: Option<String>,
    pub enabled: bool,
    pub interface: Option<String>,
    pub body: Body,
    /// A problem that arises only if the rule is compiled.
    pub compile_problem: Option<Problem>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct FirewallFile {
    pub path: Arc<str>,
    /// The line number and value of each option. Booleans are `0` or `1`, and policies are in upper
    /// case.
    pub options: HashMap<String, (usize, String)>,
    pub aliases: HashMap<String, (SourceLine, Cidr)>,
    pub sets: BTreeMap<String, IpSet>,
    pub groups: BTreeMap<String, Vec<ParsedRule>>,
    pub rules: Vec<ParsedRule>,
    pub skipped: Vec<Skipped>,
}

impl FirewallFile {
    pub fn option(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(|(_, value)| value.as_str())
    }

    pub fn line_of(&self, key: &str) -> Option<usize> {
        self.options.get(key).map(|&(line, _)| line)
    }

    pub fn bool_option(&self, key: &str, default: bool) -> bool {
        self.option(key).map_or(default, |value| value != "0")
    }

    pub fn policy(&self, key: &str, default: Action) -> Action {
        self.option(key).and_then(Action::parse).unwrap_or(default)
    }
}
