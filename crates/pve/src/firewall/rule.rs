//! Rules with their names resolved, in a form that both back ends share.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Serialize;

use super::addresses::{AddressSet, IpFamily};

pub(super) const ICMP: u8 = 1;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
pub(super) const ICMPV6: u8 = 58;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleDirection {
    In,
    Out,
    Forward,
}

impl RuleDirection {
    pub(super) fn parse(word: &str) -> Option<Self> {
        let all = [
            ("in", Self::In),
            ("out", Self::Out),
            ("forward", Self::Forward),
        ];
        all.into_iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(word))
            .map(|(_, direction)| direction)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Action {
    Accept,
    Drop,
    Reject,
}

impl Action {
    /// Parses an action, which must be in upper case.
    pub(super) fn parse(word: &str) -> Option<Self> {
        [Self::Accept, Self::Drop, Self::Reject]
            .into_iter()
            .find(|action| action.name() == word)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Accept => "ACCEPT",
            Self::Drop => "DROP",
            Self::Reject => "REJECT",
        }
    }
}

/// The protocol of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProbeProtocol {
    Tcp,
    Udp,
    /// An echo request, over ICMP or ICMPv6 as the addresses require. The port is ignored.
    Icmp,
}

/// The source or destination addresses that a rule matches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Addresses {
    #[default]
    Any,
    Only(Arc<AddressSet>),
    /// A set that is populated from outside the firewall's files, such as an SDN set.
    Unknown,
}

pub type PortRanges = Vec<RangeInclusive<u16>>;

/// A protocol and its ports. `None` matches any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceMatch {
    /// The IP protocol number.
    pub protocol: Option<u8>,
    pub ports: Option<PortRanges>,
    pub source_ports: Option<PortRanges>,
    /// True if the service is limited to an ICMP type other than echo request.
    pub excludes_ping: bool,
}

impl ServiceMatch {
    pub(super) fn new(protocol: u8, ports: &[RangeInclusive<u16>]) -> Self {
        Self {
            protocol: Some(protocol),
            ports: Some(ports.to_vec()),
            ..Self::default()
        }
    }

    pub(super) fn with_source_port(self, port: u16) -> Self {
        Self {
            source_ports: Some(vec![port..=port]),
            ..self
        }
    }
}

/// The kind of rule or condition that allowed or blocked a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A rule that the admin wrote.
    Rule,
    Policy,
    Blacklist,
    /// Any other built-in Proxmox rule, or a firewall that is disabled.
    BuiltIn,
    /// Proxmox cannot load the files, so the previously loaded rules stay active.
    NotLoaded,
}

/// One of the kernel rules that a line compiles to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct KernelMatch {
    pub family: Option<IpFamily>,
    pub service: ServiceMatch,
    pub source: Addresses,
    pub destination: Addresses,
}

/// A resolved rule, either written by the admin or built into Proxmox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirewallRule {
    pub file: Arc<str>,
    pub line: usize,
    /// The rule as written, without its comment.
    pub text: String,
    pub comment: Option<String>,
    /// False for a disabled rule, whose line starts with `|`.
    pub enabled: bool,
    pub direction: RuleDirection,
    pub action: Action,
    pub interface: Option<String>,
    pub source: Addresses,
    pub destination: Addresses,
    /// For a rule of a security group, the line that calls the group.
    pub called_at: Option<usize>,
    pub(super) cases: Vec<KernelMatch>,
    pub(super) cause: Cause,
    /// Why this rule may not apply, even to a packet that matches it.
    pub(super) caveat: Option<&'static str>,
}

impl FirewallRule {
    /// Returns the services that the rule matches. A macro can expand to several.
    pub fn services(&self) -> impl Iterator<Item = &ServiceMatch> {
        self.cases.iter().map(|case| &case.service)
    }

    /// Creates a built-in Proxmox rule. It has no line number, and `text` describes its effect.
    pub(super) fn built_in(
        direction: RuleDirection,
        action: Action,
        text: impl Into<String>,
        case: KernelMatch,
    ) -> Self {
        Self {
            file: "".into(),
            line: 0,
            text: text.into(),
            comment: None,
            enabled: true,
            direction,
            action,
            interface: None,
            source: case.source.clone(),
            destination: case.destination.clone(),
            called_at: None,
            cases: vec![case],
            cause: Cause::BuiltIn,
            caveat: None,
        }
    }

    /// Records the file and line that configure a built-in rule, if there is such a line.
    pub(super) fn configured_at(self, file: &Arc<str>, line: Option<usize>) -> Self {
        Self {
            file: file.clone(),
            line: line.unwrap_or(0),
            ..self
        }
    }
}

/// A `GROUP` line. All calls share the group's rules, so that calling a large group many times
/// stays cheap.
#[derive(Clone, Debug)]
pub(super) struct GroupCall {
    pub line: usize,
    pub enabled: bool,
    pub interface: Option<String>,
    pub rules: Arc<[FirewallRule]>,
}

/// One element of a chain.
#[derive(Clone, Debug)]
pub(super) enum Step {
    Rule(FirewallRule),
    Call(GroupCall),
}
