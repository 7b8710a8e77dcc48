//! Parses one rule line as proxmox-firewall does.

use std::collections::HashMap;
use std::sync::Arc;

use super::option::is_log_level;
use super::syntax::{alias_name, name, network, reference, word};
use crate::firewall::addresses::{AddressSet, IpFamily, Span};
use crate::firewall::context::Context;
use crate::firewall::file::{
    Backend, Body, Filter, FirewallFileKind, Operand, ParsedRule, Problem, Skipped, SourceLine,
};
use crate::firewall::macros;
use crate::firewall::names::{self, Services};
use crate::firewall::release::Release;
use crate::firewall::rule::{Action, ICMP, ICMPV6, PortRanges, RuleDirection, ServiceMatch};

type OptionMap<'a> = HashMap<&'a str, &'a str>;

fn not_a_rule() -> Problem {
    Problem::fatal(
        "the line is not a valid rule",
        "start it like 'IN ACCEPT', 'IN SSH(ACCEPT)' or 'GROUP name'",
    )
}

/// Parses a rule. If proxmox-firewall would load it without its ports, the rule is returned and
/// also reported in `skipped`.
pub(super) fn parse(
    line: &SourceLine,
    context: Context<'_>,
    skipped: &mut Vec<Skipped>,
) -> Result<ParsedRule, Problem> {
    // A `#` with nothing after it does not start a comment.
    let split = line
        .text
        .split_once('#')
        .filter(|(_, comment)| !comment.is_empty());
    let (text, comment) = split.map_or((&*line.text, None), |(text, comment)| {
        (text.trim(), Some(comment))
    });
    let (first, rest) =
        name(text.strip_prefix('|').unwrap_or(text).trim_start()).ok_or_else(not_a_rule)?;
    let (second, rest) = name(rest.trim_start()).ok_or_else(not_a_rule)?;
    if line.text.contains('\r') {
        return Err(not_a_rule());
    }

    let mut compile_problem = None;
    let (body, options) = if first == "GROUP" {
        let options = options(rest)?;
        if options.keys().any(|&key| key != "iface") {
            return Err(Problem::fatal(
                "a GROUP line takes only -i",
                "remove the other options",
            ));
        }
        (Body::Group(second.into()), options)
    } else {
        let (macro_name, verb, rest) = match rest.strip_prefix('(') {
            Some(rest) => rest
                .split_once(')')
                .map(|(verb, rest)| (Some(second), verb, rest)),
            None => Some((None, second, rest)),
        }
        .ok_or_else(not_a_rule)?;
        let direction = RuleDirection::parse(first).ok_or_else(not_a_rule)?;
        if direction == RuleDirection::Forward && context.kind == FirewallFileKind::Guest {
            return Err(not_a_rule());
        }
        let action = Action::parse(&verb.to_ascii_uppercase()).ok_or_else(not_a_rule)?;
        let options = options(rest)?;
        let (source, destination) = operands(&options)?;
        let (family, rule_service) = service(
            &options,
            context.services,
            context.release,
            &mut compile_problem,
        )?;
        let has_ports = options.contains_key("dport") || options.contains_key("sport");
        if has_ports
            && rule_service.ports.is_none()
            && rule_service.source_ports.is_none()
            && !text.starts_with('|')
        {
            let reason = "proxmox-firewall applies the rule without its ports";
            skipped.push(
                Problem::skipped(reason, "name the protocol as '-p tcp' or '-p udp'")
                    .at(context.path, line),
            );
        }
        let services = match macro_name {
            Some(name) => with_macro(name, &rule_service, context.services, &mut compile_problem),
            None => vec![(family, rule_service)],
        };
        if direction == RuleDirection::Forward && options.contains_key("iface") {
            compile_problem = Some(Problem::skipped(
                "a FORWARD rule cannot name an interface",
                "remove -i",
            ));
        }
        (
            Body::Filter(Filter {
                direction,
                action,
                services,
                source,
                destination,
            }),
            options,
        )
    };
    let interface = options
        .get("iface")
        .map(|name| interface(name, context.kind))
        .transpose()?;
    Ok(ParsedRule {
        line: SourceLine {
            number: line.number,
            text: text.into(),
        },
        comment: comment.map(|comment| comment.trim().into()),
        enabled: !text.starts_with('|'),
        interface,
        body,
        compile_problem,
    })
}

fn options(text: &str) -> Result<OptionMap<'_>, Problem> {
    let mut options = OptionMap::new();
    let mut text = text.trim_start();
    while !text.is_empty() {
        let bad = || {
            let fix = "use -i, -p, -source, -dest, -sport, -dport, -icmp-type and -log, each at most once";
            Problem::fatal(format!("'{text}' is not understood"), fix)
        };
        let (key, rest) = text
            .strip_prefix("--")
            .or(text.strip_prefix('-'))
            .and_then(name)
            .ok_or_else(bad)?;
        let (value, rest) = word(rest.trim_start()).ok_or_else(bad)?;
        let key = match key {
            "p" => "proto",
            "i" => "iface",
            "log" if is_log_level(value) => key,
            "proto" | "iface" | "dport" | "sport" | "source" | "dest" | "icmp-type" => key,
            _ => return Err(bad()),
        };
        if options.insert(key, value).is_some() {
            return Err(bad());
        }
        text = rest;
    }
    Ok(options)
}

fn interface(name: &str, kind: FirewallFileKind) -> Result<String, Problem> {
    if kind != FirewallFileKind::Guest {
        return Ok(name.into());
    }
    let index = name
        .strip_prefix("net")
        .and_then(|index| index.parse::<u16>().ok());
    index
        .map(|index| format!("net{index}"))
        .ok_or_else(|| Problem::fatal(format!("'{name}' is not a NIC"), "write it like '-i net0'"))
}

fn operands(options: &OptionMap<'_>) -> Result<(Option<Operand>, Option<Operand>), Problem> {
    let read = |key| options.get(key).map(|text| operand(text)).transpose();
    match (read("source")?, read("dest")?) {
        (Some(Operand::Literal(one, _)), Some(Operand::Literal(other, _))) if one != other => Err(
            Problem::fatal("the rule mixes IPv4 and IPv6", "write one rule for each"),
        ),
        both => Ok(both),
    }
}

fn operand(text: &str) -> Result<Operand, Problem> {
    let span = |item: &str| match item.split_once('-') {
        Some((first, last)) => Span::between(first.parse().ok()?, last.parse().ok()?),
        None => network(item).map(Span::from),
    };
    let literal = text
        .split(',')
        .map(span)
        .collect::<Option<Vec<Span>>>()
        .and_then(|spans| {
            let family = spans.first()?.family;
            let uniform = spans.iter().all(|span| span.family == family);
            uniform.then(|| Operand::Literal(family, Arc::new(AddressSet::of(spans))))
        });
    literal
        .or_else(|| text.strip_prefix('+').and_then(reference).map(Operand::Set))
        .or_else(|| alias_name(text).map(Operand::Alias))
        .ok_or_else(|| {
            let fix = "write addresses of one family, like 192.0.2.0/24, or dc/alias, or +dc/set";
            Problem::fatal(format!("'{text}' is not an address"), fix)
        })
}

/// Parses a rule's protocol and ports. The ports are ignored unless the protocol is known to have
/// ports.
fn service(
    options: &OptionMap<'_>,
    services: &Services,
    release: Release,
    compile_problem: &mut Option<Problem>,
) -> Result<(Option<IpFamily>, ServiceMatch), Problem> {
    if options.contains_key("dport") && options.contains_key("icmp-type") {
        return Err(Problem::fatal(
            "the rule has both -dport and -icmp-type",
            "remove -dport",
        ));
    }
    let Some(&name) = options.get("proto") else {
        return Ok((None, ServiceMatch::default()));
    };
    // nft looks up other names in /etc/protocols, which also lists them in upper case.
    let upper = (!name.contains(char::is_lowercase)).then(|| name.to_ascii_lowercase());
    let protocol = name
        .parse()
        .ok()
        .or_else(|| names::protocol(upper.as_deref().unwrap_or(name)));
    if protocol.is_none() {
        *compile_problem = Some(Problem::fatal(
            format!("'{name}' is not a protocol"),
            "write one such as '-p tcp'",
        ));
    }
    let mut service = ServiceMatch {
        protocol,
        ..ServiceMatch::default()
    };
    let family = match name {
        "icmp" | "1" => Some(IpFamily::V4),
        "icmpv6" | "ipv6-icmp" | "58" => Some(IpFamily::V6),
        _ => None,
    };
    if let Some(family) = family
        && let Some(&text) = options.get("icmp-type")
    {
        let pings = release
            .icmp_type_pings(text, family == IpFamily::V6)
            .ok_or_else(|| {
                let reason =
                    format!("'{text}' is not an ICMP type that this proxmox-firewall knows");
                Problem::fatal(
                    reason,
                    "write its number, or nft's name for it such as echo-request",
                )
            })?;
        service.excludes_ping = !pings;
    } else if names::transport(name).is_some() {
        let read = |key| {
            options
                .get(key)
                .map(|list| port_list(list, services))
                .transpose()
        };
        service.ports = read("dport")?;
        service.source_ports = read("sport")?;
    }
    Ok((family, service))
}

fn port_list(list: &str, services: &Services) -> Result<PortRanges, Problem> {
    let port = |text: &str| text.parse().ok().or_else(|| services.for_nftables(text));
    let range = |item: &str| {
        let (first, last) = item.split_once(':').unwrap_or((item, item));
        let range = port(first)
            .zip(port(last))
            .map(|(first, last)| first..=last);
        range.filter(|range| !range.is_empty()).ok_or_else(|| {
            let fix =
                "write numbers up to 65535 or names from /etc/services, and a range like 8000:8010";
            Problem::fatal(format!("'{item}' is not a port"), fix)
        })
    };
    list.split(',').map(range).collect()
}

/// Expands a macro. A packet must match both the macro and the rule's own options.
fn with_macro(
    name: &str,
    rule_service: &ServiceMatch,
    services: &Services,
    compile_problem: &mut Option<Problem>,
) -> Vec<(Option<IpFamily>, ServiceMatch)> {
    let Some(parts) = macros::find(name, Backend::Nftables) else {
        *compile_problem = Some(Problem::skipped(
            format!("there is no macro '{name}'"),
            "check its case, as in SSH or Ping",
        ));
        return Vec::new();
    };
    let mut expanded = Vec::new();
    for part in parts {
        let is_icmp = matches!(names::protocol(part.protocol), Some(ICMP | ICMPV6));
        let ports_key = if is_icmp { "icmp-type" } else { "dport" };
        let written = [
            ("proto", Some(part.protocol)),
            (ports_key, part.ports),
            ("sport", part.source_ports),
        ];
        let options = written
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .collect();
        // The macro table uses iptables' names for ICMP types, which only the current release
        // accepts.
        let Ok((family, macro_service)) =
            service(&options, services, Release(None), compile_problem)
        else {
            continue;
        };
        if rule_service.protocol.is_some() && rule_service.protocol != macro_service.protocol {
            // nft loads a rule with two conflicting protocols, which never matches, unless the rule
            // tests an ICMP type.
            if is_icmp || matches!(rule_service.protocol, Some(ICMP | ICMPV6)) {
                let fix = "use either the macro, or -p with ports";
                *compile_problem = Some(Problem::fatal(
                    format!("the rule's protocol contradicts the macro {name}"),
                    fix,
                ));
            }
            continue;
        }
        let both = ServiceMatch {
            protocol: macro_service.protocol,
            ports: intersect(&rule_service.ports, &macro_service.ports),
            source_ports: intersect(&rule_service.source_ports, &macro_service.source_ports),
            excludes_ping: rule_service.excludes_ping || macro_service.excludes_ping,
        };
        expanded.push((family, both));
    }
    expanded
}

/// Returns the intersection of two port lists, where `None` stands for all ports.
fn intersect(one: &Option<PortRanges>, other: &Option<PortRanges>) -> Option<PortRanges> {
    let Some(one) = one else { return other.clone() };
    let Some(other) = other else {
        return Some(one.clone());
    };
    let pairs = one.iter().flat_map(|a| {
        other
            .iter()
            .map(move |b| *a.start().max(b.start())..=*a.end().min(b.end()))
    });
    Some(pairs.filter(|range| !range.is_empty()).collect())
}
