//! Evaluates the first packet of a connection against a chain, for many source addresses at once.
//!
//! Some rules may or may not match, so a chain is walked twice: in the worst case only the
//! uncertain DROP and REJECT rules match, and in the best case only the uncertain ACCEPT rules. A
//! connection is open or blocked only if both walks agree.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;

use super::addresses::{AddressSet, IpFamily, Pool, Span};
use super::file::{Skipped, excerpt};
use super::rule::{
    Action, Addresses, Cause, FirewallRule, ICMP, ICMPV6, KernelMatch, ProbeProtocol,
    RuleDirection, Step, TCP, UDP,
};

/// Whether the firewall allows a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReachState {
    Open,
    Blocked,
    Unknown,
}

/// Whether the firewall allows a connection, and which rule decides that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reach {
    pub state: ReachState,
    pub because: String,
    pub file: Option<String>,
    pub line: Option<usize>,
    #[serde(skip)]
    pub cause: Cause,
}

impl Reach {
    pub fn new(state: ReachState, because: impl Into<String>) -> Self {
        Self {
            state,
            because: because.into(),
            file: None,
            line: None,
            cause: Cause::BuiltIn,
        }
    }

    pub(super) fn at(self, file: &str, line: Option<usize>) -> Self {
        Self {
            file: Some(file.to_owned()).filter(|file| !file.is_empty()),
            line,
            ..self
        }
    }

    pub(super) fn not_loaded(culprit: &Skipped) -> Self {
        let Skipped {
            file, line, reason, ..
        } = culprit;
        let because = format!(
            "Proxmox may be unable to load its rules because of line {line} of {file}: {reason}"
        );
        Self {
            cause: Cause::NotLoaded,
            ..Self::new(ReachState::Unknown, because).at(file, Some(*line))
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Packet<'a> {
    pub direction: RuleDirection,
    pub family: IpFamily,
    pub protocol: ProbeProtocol,
    pub port: u16,
    pub destination: Option<IpAddr>,
    pub interface: Option<&'a str>,
    /// True if `interface` is a guest's NIC, which cannot be compared with an `-i` option inside a
    /// group.
    pub on_nic: bool,
}

/// Whether a rule matches a packet. `Maybe` holds the reason for the uncertainty.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RuleMatch {
    No,
    Maybe(&'static str),
    Yes,
}

impl RuleMatch {
    fn when(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (_, Self::No) | (Self::Yes, _) => other,
            _ => self,
        }
    }
}

const UNKNOWN_SET: RuleMatch =
    RuleMatch::Maybe("its set is filled from outside the firewall's files");

fn match_interface(wanted: Option<&str>, actual: Option<&str>) -> RuleMatch {
    match (wanted, actual) {
        (None, _) => RuleMatch::Yes,
        (Some(_), None) => {
            RuleMatch::Maybe("it depends on the interface that the connection arrives on")
        }
        // Only proxmox-firewall accepts a wildcard.
        (Some(wanted), Some(actual)) => RuleMatch::when(
            wanted
                .strip_suffix('*')
                .map_or(wanted == actual, |stem| actual.starts_with(stem)),
        ),
    }
}

impl Packet<'_> {
    /// Matches the packet against every condition except the source address.
    fn match_case(&self, case: &KernelMatch) -> RuleMatch {
        let service = &case.service;
        let (number, is_ping) = match (self.protocol, self.family) {
            (ProbeProtocol::Tcp, _) => (TCP, false),
            (ProbeProtocol::Udp, _) => (UDP, false),
            (ProbeProtocol::Icmp, IpFamily::V4) => (ICMP, true),
            (ProbeProtocol::Icmp, IpFamily::V6) => (ICMPV6, true),
        };
        let basics = case.family.is_none_or(|family| family == self.family)
            && service.protocol.is_none_or(|protocol| protocol == number)
            && service
                .ports
                .as_ref()
                .is_none_or(|ports| ports.iter().any(|range| range.contains(&self.port)))
            && !(is_ping && service.excludes_ping);
        let source_port = match &service.source_ports {
            Some(ports)
                if !ports
                    .iter()
                    .any(|range| *range.start() <= 1 && *range.end() == u16::MAX) =>
            {
                RuleMatch::Maybe("it depends on the source port")
                    .and(RuleMatch::when(!ports.is_empty()))
            }
            _ => RuleMatch::Yes,
        };
        let destination = match (&case.destination, self.destination) {
            (Addresses::Any, _) => RuleMatch::Yes,
            (Addresses::Unknown, _) => UNKNOWN_SET,
            (Addresses::Only(set), Some(address)) => RuleMatch::when(set.contains(address)),
            (Addresses::Only(_), None) => {
                RuleMatch::Maybe("it depends on which of the node's addresses is used")
            }
        };
        let source = if matches!(case.source, Addresses::Unknown) {
            UNKNOWN_SET
        } else {
            RuleMatch::Yes
        };
        RuleMatch::when(basics)
            .and(source_port)
            .and(destination)
            .and(source)
    }
}

/// A range of source addresses, and the rule that decides them.
struct DecidedRange<'a> {
    span: Span,
    rule: &'a FirewallRule,
    fit: RuleMatch,
}

impl DecidedRange<'_> {
    fn is_open(&self) -> bool {
        self.rule.action == Action::Accept
    }

    fn explain(&self, state: ReachState) -> Reach {
        let FirewallRule {
            file,
            line,
            text,
            action,
            cause,
            ..
        } = self.rule;
        let verb = action.name().to_ascii_lowercase();
        let because = match (cause, self.fit) {
            (Cause::Rule, RuleMatch::Maybe(caveat)) => {
                format!(
                    "'{}' on line {line} of {file} may {verb} it: {caveat}",
                    excerpt(text)
                )
            }
            (Cause::Rule, _) => format!("'{}' on line {line} of {file} {verb}s it", excerpt(text)),
            (_, RuleMatch::Maybe(caveat)) => format!("{text}: {caveat}"),
            _ => text.clone(),
        };
        Reach {
            cause: *cause,
            ..Reach::new(state, because).at(file, Some(*line).filter(|&line| line > 0))
        }
    }
}

struct Walk<'a> {
    packet: Packet<'a>,
    best_case: bool,
    undecided: Pool,
    shares: Vec<DecidedRange<'a>>,
    /// The sets that were already applied. Visiting a set or group again decides nothing new, and
    /// would make the walk quadratic.
    visited_sets: HashSet<*const AddressSet>,
}

impl<'a> Walk<'a> {
    fn run(
        chain: &'a [Step],
        packet: Packet<'a>,
        sources: &AddressSet,
        best_case: bool,
    ) -> Vec<DecidedRange<'a>> {
        let mut walk = Self {
            packet,
            best_case,
            undecided: Pool::new(sources),
            shares: Vec::new(),
            visited_sets: HashSet::new(),
        };
        let mut visited_groups = HashSet::new();
        for step in chain {
            match step {
                _ if walk.undecided.is_empty() => break,
                Step::Rule(rule) => walk.apply(
                    rule,
                    match_interface(rule.interface.as_deref(), packet.interface),
                ),
                Step::Call(call) => {
                    let fit = RuleMatch::when(call.enabled)
                        .and(match_interface(call.interface.as_deref(), packet.interface));
                    if fit != RuleMatch::No
                        && visited_groups.insert((call.rules.as_ptr(), fit == RuleMatch::Yes))
                    {
                        let interface = if packet.on_nic {
                            None
                        } else {
                            packet.interface
                        };
                        for rule in call.rules.iter() {
                            walk.apply(
                                rule,
                                fit.and(match_interface(rule.interface.as_deref(), interface)),
                            );
                        }
                    }
                }
            }
        }
        walk.shares
    }

    fn apply(&mut self, rule: &'a FirewallRule, fit: RuleMatch) {
        if !rule.enabled || rule.direction != self.packet.direction {
            return;
        }
        let everyone = [Span::all(self.packet.family)];
        for case in &rule.cases {
            let fit = fit
                .and(rule.caveat.map_or(RuleMatch::Yes, RuleMatch::Maybe))
                .and(self.packet.match_case(case));
            let assumed_to_match = (rule.action == Action::Accept) == self.best_case;
            if fit == RuleMatch::No || (fit != RuleMatch::Yes && !assumed_to_match) {
                continue;
            }
            let spans = match &case.source {
                Addresses::Only(set) if !self.visited_sets.insert(Arc::as_ptr(set)) => continue,
                Addresses::Only(set) => set.spans(),
                Addresses::Any | Addresses::Unknown => &everyone,
            };
            for &span in spans {
                for span in self.undecided.take(span) {
                    self.shares.push(DecidedRange { span, rule, fit });
                }
            }
        }
    }
}

/// The results of the worst-case and best-case walks. A chain ends with its policy, so each walk
/// decides every source.
pub(super) struct WalkOutcome<'a> {
    worst: Vec<DecidedRange<'a>>,
    best: Vec<DecidedRange<'a>>,
}

impl<'a> WalkOutcome<'a> {
    pub fn of(chain: &'a [Step], packet: Packet<'a>, sources: &AddressSet) -> Self {
        Self {
            worst: Walk::run(chain, packet, sources, false),
            best: Walk::run(chain, packet, sources, true),
        }
    }

    pub fn any_certainly_open(&self) -> bool {
        self.worst.iter().any(DecidedRange::is_open)
    }

    pub fn any_possibly_open(&self) -> bool {
        self.best.iter().any(DecidedRange::is_open)
    }

    /// Combines both walks. The result is open or blocked only if that holds for every source.
    pub fn reach(&self) -> Reach {
        let surely_blocked = self.best.iter().find(|share| !share.is_open());
        let uncertain = self
            .best
            .iter()
            .chain(&self.worst)
            .find(|share| share.fit != RuleMatch::Yes);
        match (self.worst.first(), surely_blocked, uncertain) {
            (Some(share), ..) if self.worst.iter().all(DecidedRange::is_open) => {
                share.explain(ReachState::Open)
            }
            (_, Some(share), _) if !self.any_possibly_open() => share.explain(ReachState::Blocked),
            (_, Some(share), _) => {
                let reach = share.explain(ReachState::Unknown);
                let because = format!(
                    "it depends on the address, and {} is blocked: {}",
                    share.span, reach.because
                );
                Reach { because, ..reach }
            }
            (.., Some(share)) => share.explain(ReachState::Unknown),
            _ => Reach::new(ReachState::Unknown, "no rule decides it"),
        }
    }
}
