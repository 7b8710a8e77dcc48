//! Splits text into lines, section headers, words and names as pve-firewall does.

use crate::firewall::file::{FirewallSection, Scope, ScopedName, SourceLine};
use crate::firewall::names::is_name_char;
use crate::value::is_space;

pub(super) fn is_name(text: &str) -> bool {
    text.len() >= 2
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(is_name_char)
}

/// Returns the leading word and the text directly after it.
pub(super) fn word(text: &str) -> Option<(&str, &str)> {
    let end = text.find(is_space).unwrap_or(text.len());
    (end > 0).then(|| text.split_at(end))
}

pub(super) fn alias_name(text: &str) -> Option<ScopedName> {
    let ScopedName { scope, name } = ScopedName::split(text);
    (scope != Scope::Sdn && is_name(&name)).then(|| ScopedName {
        scope,
        name: name.to_ascii_lowercase(),
    })
}

/// Returns the lines that are neither empty nor comments. Surrounding spaces, tabs and Latin-1
/// no-break spaces are removed, but a carriage return is kept.
pub fn lines(bytes: &[u8]) -> impl Iterator<Item = SourceLine> {
    bytes
        .split(|&byte| byte == b'\n')
        .zip(1..)
        .filter_map(|(line, number)| {
            let is_text = |byte: &u8| !matches!(byte, b' ' | b'\t' | 0xa0);
            let trimmed = &line[line.iter().position(is_text)?..=line.iter().rposition(is_text)?];
            let text = String::from_utf8_lossy(trimmed).into_owned();
            (!text.starts_with('#') && !text.chars().all(is_space))
                .then_some(SourceLine { number, text })
        })
}

/// Returns the section that this line would open in `cluster.fw`. The section's name is not
/// validated.
pub fn header(text: &str) -> Option<FirewallSection> {
    if !text.starts_with('[') {
        return None;
    }
    let text = text.to_ascii_lowercase();
    let named = |keyword: &str| {
        let rest = text
            .strip_prefix(keyword)?
            .strip_prefix(is_space)?
            .trim_start_matches(is_space);
        word(rest)?.0.rmatch_indices(']').find_map(|(end, _)| {
            let tail = rest[end + 1..].trim_start_matches(is_space);
            (end > 0 && (tail.is_empty() || tail.starts_with('#'))).then(|| rest[..end].to_owned())
        })
    };
    match text.as_str() {
        "[options]" => Some(FirewallSection::Options),
        "[aliases]" => Some(FirewallSection::Aliases),
        "[rules]" => Some(FirewallSection::Rules),
        _ => named("[ipset")
            .map(FirewallSection::Set)
            .or_else(|| named("[group").map(FirewallSection::Group)),
    }
}
