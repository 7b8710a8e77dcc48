//! Splits text into section headers, words, names and networks as proxmox-firewall does.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::firewall::file::{FirewallSection, Problem, Scope, ScopedName};
use crate::firewall::names::is_name_char;

/// Returns the leading name and the text directly after it.
pub(super) fn name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c| !is_name_char(c)).unwrap_or(text.len());
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        .then(|| text.split_at(end))
}

/// Returns the leading word and the remaining text, without the whitespace between them.
pub(super) fn word(text: &str) -> Option<(&str, &str)> {
    let (word, rest) = text
        .split_once(|c: char| c.is_ascii_whitespace())
        .unwrap_or((text, ""));
    (!word.is_empty()).then(|| (word, rest.trim_start()))
}

pub(super) fn is_comment_or_empty(text: &str) -> bool {
    text.is_empty() || text.starts_with('#')
}

pub(super) fn network(text: &str) -> Option<IpNetwork> {
    match text.split_once('/') {
        Some((address, prefix)) => IpNetwork::new(address.parse().ok()?, prefix.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(Into::into),
    }
}

/// Parses a reference to an alias or set. After a scope such as `dc/`, any text is accepted as a
/// name.
pub(super) fn reference(text: &str) -> Option<ScopedName> {
    let reference = ScopedName::split(text);
    let valid = match reference.scope {
        Scope::Unscoped => matches!(name(text), Some((_, ""))),
        _ => !reference.name.is_empty(),
    };
    valid.then_some(reference)
}

pub(super) fn alias_name(text: &str) -> Option<ScopedName> {
    let ScopedName { scope, name } = reference(text)?;
    (scope != Scope::Sdn).then(|| ScopedName {
        scope,
        name: name.to_ascii_lowercase(),
    })
}

pub(super) fn header(text: &str) -> Option<FirewallSection> {
    let named = |keyword: &str| {
        let rest = text
            .strip_prefix(keyword)?
            .strip_prefix(|c: char| c.is_ascii_whitespace())?;
        let (name, rest) = name(rest.trim_start())?;
        is_comment_or_empty(rest.strip_prefix(']')?.trim_start()).then(|| name.to_owned())
    };
    match text.to_ascii_lowercase().as_str() {
        "[options]" => Some(FirewallSection::Options),
        "[aliases]" => Some(FirewallSection::Aliases),
        "[rules]" => Some(FirewallSection::Rules),
        _ => named("[IPSET")
            .map(FirewallSection::Set)
            .or_else(|| named("[group").map(FirewallSection::Group)),
    }
}

pub(super) fn repeated(name: &str) -> Problem {
    Problem::fatal(format!("'{name}' is defined twice"), "keep one of the two")
}
