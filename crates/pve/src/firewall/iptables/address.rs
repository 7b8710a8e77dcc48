//! Parses addresses. pve-firewall validates them with Net::IP, and then passes them unchanged to
//! iptables or ipset, which parse them differently.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnetwork::IpNetwork;

use crate::firewall::addresses::{AddressSet, IpFamily, Span, format_network};
use crate::firewall::file::{Cidr, Operand, Problem};
use crate::firewall::names::is_digits;

fn not_an_address(text: &str) -> Problem {
    Problem::skipped(
        format!("'{text}' is not an address"),
        "write it like 192.0.2.7 or 192.0.2.0/24",
    )
}

/// Returns whether the number has a leading zero, which makes iptables and ipset read it as octal.
pub(super) fn has_leading_zero(number: &str) -> bool {
    number.len() > 1 && number.starts_with('0')
}

/// Parses the value of an alias or an entry of a set. Host bits are allowed here.
pub(super) fn cidr(text: &str) -> Result<Cidr, Problem> {
    let (address, length) = text
        .split_once('/')
        .map_or((text, None), |(a, length)| (a, Some(length)));
    let address: IpAddr = address.parse().map_err(|_| not_an_address(text))?;
    let bits = IpFamily::of(address).bits();
    let prefix = match length {
        None => Some(bits),
        Some(length) if !is_digits(length) => return Err(not_an_address(text)),
        Some(length) => length
            .parse()
            .ok()
            .filter(|&prefix| prefix <= bits && !has_leading_zero(length)),
    };
    Ok(Cidr { address, prefix })
}

/// Parses an address as Net::IP does (`10.1` is 10.1.0.0). Also returns whether iptables reads the
/// same address.
fn parse_lenient(text: &str) -> Option<(IpAddr, bool)> {
    if text.contains(':') {
        return Some((text.parse().ok()?, true));
    }
    let mut octets = [0; 4];
    for (index, part) in text.split('.').enumerate() {
        if !is_digits(part) || part.len() > 3 {
            return None;
        }
        *octets.get_mut(index)? = part.parse().ok()?;
    }
    Some((
        Ipv4Addr::from(octets).into(),
        !text.split('.').any(has_leading_zero),
    ))
}

/// Parses one element of an address list. Also returns whether iptables is certain to read the same
/// range.
fn element(text: &str) -> Result<(Span, bool), Problem> {
    let bad = || not_an_address(text);
    if let Some((address, length)) = text
        .split_once('/')
        .filter(|(_, length)| !length.is_empty())
    {
        let (address, plain) = parse_lenient(address).ok_or_else(bad)?;
        if !is_digits(length) {
            // Net::IP ignores a suffix that is not a prefix length, but iptables accepts a netmask
            // there.
            let network = length
                .parse()
                .ok()
                .and_then(|mask| IpNetwork::with_netmask(address, mask).ok());
            return Ok(network.map_or((address.into(), false), |network| (network.into(), plain)));
        }
        let network = length
            .parse()
            .ok()
            .and_then(|prefix| IpNetwork::new(address, prefix).ok());
        let network = network.ok_or_else(bad)?;
        if network.network() != address {
            let fix = format!(
                "write {} for the network, or {address} for the host",
                format_network(network)
            );
            return Err(Problem::skipped(format!("{text} has host bits set"), fix));
        }
        Ok((network.into(), plain && !has_leading_zero(length)))
    } else if let Some((first, last)) = text.split_once('-') {
        let ends = parse_lenient(first).zip(parse_lenient(last));
        let span = ends
            .and_then(|(first, last)| Span::between(first.0, last.0))
            .ok_or_else(|| {
                Problem::skipped(
                    format!("'{text}' is not a range"),
                    "write two whole addresses, the lower first",
                )
            })?;
        Ok((
            span,
            first.parse::<IpAddr>().is_ok() && last.parse::<IpAddr>().is_ok(),
        ))
    } else {
        parse_lenient(text)
            .map(|(address, plain)| (address.into(), plain))
            .ok_or_else(bad)
    }
}

/// Parses a rule's comma-separated addresses, or a single range.
pub(super) fn list(text: &str, compile_problem: &mut Option<Problem>) -> Result<Operand, Problem> {
    let elements = text
        .split(',')
        .map(element)
        .collect::<Result<Vec<_>, _>>()?;
    let family = elements
        .first()
        .ok_or_else(|| not_an_address(text))?
        .0
        .family;
    if elements.iter().any(|(span, _)| span.family != family) {
        return Err(mixed_families());
    }
    if elements.len() > 1 && text.contains('-') {
        return Err(Problem::skipped(
            "a list cannot hold a range",
            "give the range a rule of its own",
        ));
    }
    if elements.iter().any(|&(_, plain)| !plain) {
        compile_problem.get_or_insert(Problem::fatal(
            format!("iptables refuses or misreads '{text}'"),
            "write whole addresses and prefix lengths, without leading zeros",
        ));
    }
    Ok(Operand::Literal(
        family,
        Arc::new(AddressSet::of(elements.into_iter().map(|(span, _)| span))),
    ))
}

pub(super) fn mixed_families() -> Problem {
    Problem::skipped("the rule mixes IPv4 and IPv6", "write one rule for each")
}
