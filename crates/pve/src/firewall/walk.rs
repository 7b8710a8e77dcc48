//! Evaluates the first packet of a connection against a chain, for many source addresses at once.
//!
//! Some rules may or may not match. So a chain is walked twice: in the worst case only the uncertain
//! DROP and REJECT rules match, and in the best case only the uncertain ACCEPT rules. A connection is
//! open or blocked only if both walks agree.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;

use super::addresses::{AddressSet, Family, Pool, Span};
use super::file::{Skipped, excerpt};
use super::rule::{
    Action, Addresses, Case, Cause, Direction, ICMP, ICMPV6, Protocol, Rule, Step, TCP, UDP,
};

/// Whether the firewall allows a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Open,
    Blocked,
    Unknown,
}

/// Whether the firewall allows a connection, and which rule decides that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reach {
    pub state: State,
    pub because: String,
    pub file: Option<String>,
    pub line: Option<usize>,
    #[serde(skip)]
    pub cause: Cause,
}

impl Reach {
    pub fn new(state: State, because: impl Into<String>) -> Self {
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
            ..Self::new(State::Unknown, because).at(file, Some(*line))
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Packet<'a> {
    pub direction: Direction,
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
    pub destination: Option<IpAddr>,
    pub interface: Option<&'a str>,
    /// True if `interface` is a guest's NIC, which cannot be compared with an `-i` option inside a
    /// group.
    pub on_nic: bool,
}

/// Whether a rule matches a packet. `Maybe` holds the reason for the uncertainty.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fit {
    No,
    Maybe(&'static str),
    Yes,
}

impl Fit {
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

const UNKNOWN_SET: Fit = Fit::Maybe("its set is filled from outside the firewall's files");

fn fit_interface(wanted: Option<&str>, actual: Option<&str>) -> Fit {
    match (wanted, actual) {
        (None, _) => Fit::Yes,
        (Some(_), None) => Fit::Maybe("it depends on the interface that the connection arrives on"),
        // Only proxmox-firewall accepts a wildcard.
        (Some(wanted), Some(actual)) => Fit::when(
            wanted
                .strip_suffix('*')
                .map_or(wanted == actual, |stem| actual.starts_with(stem)),
        ),
    }
}

impl Packet<'_> {
    /// Matches the packet against every condition except the source address.
    fn fit(&self, case: &Case) -> Fit {
        let service = &case.service;
        let (number, is_ping) = match (self.protocol, self.family) {
            (Protocol::Tcp, _) => (TCP, false),
            (Protocol::Udp, _) => (UDP, false),
            (Protocol::Icmp, Family::V4) => (ICMP, true),
            (Protocol::Icmp, Family::V6) => (ICMPV6, true),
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
                Fit::Maybe("it depends on the source port").and(Fit::when(!ports.is_empty()))
            }
            _ => Fit::Yes,
        };
        let destination = match (&case.destination, self.destination) {
            (Addresses::Any, _) => Fit::Yes,
            (Addresses::Unknown, _) => UNKNOWN_SET,
            (Addresses::Only(set), Some(address)) => Fit::when(set.contains(address)),
            (Addresses::Only(_), None) => {
                Fit::Maybe("it depends on which of the node's addresses is used")
            }
        };
        let source = if matches!(case.source, Addresses::Unknown) {
            UNKNOWN_SET
        } else {
            Fit::Yes
        };
        Fit::when(basics)
            .and(source_port)
            .and(destination)
            .and(source)
    }
}

/// A range of source addresses, and the rule that decides them.
struct Share<'a> {
    span: Span,
    rule: &'a Rule,
    fit: Fit,
}

impl Share<'_> {
    fn is_open(&self) -> bool {
        self.rule.action == Action::Accept
    }

    fn explain(&self, state: State) -> Reach {
        let Rule {
            file,
            line,
            text,
            action,
            cause,
            ..
        } = self.rule;
        let verb = action.name().to_ascii_lowercase();
        let because = match (cause, self.fit) {
            (Cause::Rule, Fit::Maybe(caveat)) => {
                format!(
                    "'{}' on line {line} of {file} may {verb} it: {caveat}",
                    excerpt(text)
                )
            }
            (Cause::Rule, _) => format!("'{}' on line {line} of {file} {verb}s it", excerpt(text)),
            (_, Fit::Maybe(caveat)) => format!("{text}: {caveat}"),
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
    shares: Vec<Share<'a>>,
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
    ) -> Vec<Share<'a>> {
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
                    fit_interface(rule.interface.as_deref(), packet.interface),
                ),
                Step::Call(call) => {
                    let fit = Fit::when(call.enabled)
                        .and(fit_interface(call.interface.as_deref(), packet.interface));
                    if fit != Fit::No
                        && visited_groups.insert((call.rules.as_ptr(), fit == Fit::Yes))
                    {
                        let interface = if packet.on_nic {
                            None
                        } else {
                            packet.interface
                        };
                        for rule in call.rules.iter() {
                            walk.apply(
                                rule,
                                fit.and(fit_interface(rule.interface.as_deref(), interface)),
                            );
                        }
                    }
                }
            }
        }
        walk.shares
    }

    fn apply(&mut self, rule: &'a Rule, fit: Fit) {
        if !rule.enabled || rule.direction != self.packet.direction {
            return;
        }
        let everyone = [Span::all(self.packet.family)];
        for case in &rule.cases {
            let fit = fit
                .and(rule.doubt.map_or(Fit::Yes, Fit::Maybe))
                .and(self.packet.fit(case));
            let assumed_to_match = (rule.action == Action::Accept) == self.best_case;
            if fit == Fit::No || (fit != Fit::Yes && !assumed_to_match) {
                continue;
            }
            let spans = match &case.source {
                Addresses::Only(set) if !self.visited_sets.insert(Arc::as_ptr(set)) => continue,
                Addresses::Only(set) => set.spans(),
                Addresses::Any | Addresses::Unknown => &everyone,
            };
            for &span in spans {
                for span in self.undecided.take(span) {
                    self.shares.push(Share { span, rule, fit });
                }
            }
        }
    }
}

/// The results of the worst-case and best-case walks. A chain ends with its policy, so each walk
/// decides every source.
pub(super) struct Outcome<'a> {
    worst: Vec<Share<'a>>,
    best: Vec<Share<'a>>,
}

impl<'a> Outcome<'a> {
    pub fn of(chain: &'a [Step], packet: Packet<'a>, sources: &AddressSet) -> Self {
        Self {
            worst: Walk::run(chain, packet, sources, false),
            best: Walk::run(chain, packet, sources, true),
        }
    }

    pub fn some_surely_open(&self) -> bool {
        self.worst.iter().any(Share::is_open)
    }

    pub fn some_possibly_open(&self) -> bool {
        self.best.iter().any(Share::is_open)
    }

    /// Combines both walks. The result is open or blocked only if that holds for every source.
    pub fn reach(&self) -> Reach {
        let surely_blocked = self.best.iter().find(|share| !share.is_open());
        let uncertain = self
            .best
            .iter()
            .chain(&self.worst)
            .find(|share| share.fit != Fit::Yes);
        match (self.worst.first(), surely_blocked, uncertain) {
            (Some(share), ..) if self.worst.iter().all(Share::is_open) => {
                share.explain(State::Open)
            }
            (_, Some(share), _) if !self.some_possibly_open() => share.explain(State::Blocked),
            (_, Some(share), _) => {
                let reach = share.explain(State::Unknown);
                let because = format!(
                    "it depends on the address, and {} is blocked: {}",
                    share.span, reach.because
                );
                Reach { because, ..reach }
            }
            (.., Some(share)) => share.explain(State::Unknown),
            _ => Reach::new(State::Unknown, "no rule decides it"),
        }
    }
}
