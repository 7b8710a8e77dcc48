//! Parses entries given on the command line. Unambiguous input is accepted, and anything else gets
//! an explanatory error.

use super::access_entry::AccessEntry;
use super::lints::{self, is_protocol, lint_address_range};
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::net::Net;

const SCHEMES: [(&str, &str); 7] = [
    ("http", "80"),
    ("https", "443"),
    ("ws", "80"),
    ("wss", "443"),
    ("ssh", "22"),
    ("tcp", ""),
    ("udp", ""),
];

/// Joins a protocol to the preceding word, so that `53 udp` becomes `53/udp`.
fn with_protocol_joined(text: &str) -> String {
    let mut joined = String::new();
    for word in text.split_whitespace() {
        if !joined.is_empty() {
            joined.push(if is_protocol(word) { '/' } else { ' ' });
        }
        joined.push_str(word);
    }
    joined
}

/// Converts a URL to the equivalent policy entry.
fn entry_of_url(url: &str, scheme: &str, rest: &str) -> Result<String, String> {
    let scheme = scheme.to_lowercase();
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if authority.contains(['@', '[']) || authority.is_empty() {
        return Err("write only the URL's host, as a NAME or an IPv4 ADDR:PORT".into());
    }
    let default_port = SCHEMES
        .iter()
        .find(|(name, _)| *name == scheme)
        .map_or("", |(_, port)| port);
    let (host, port) = authority
        .split_once(':')
        .unwrap_or((authority, default_port));
    let entry = if !host.chars().all(|c| c.is_ascii_digit() || c == '.') {
        // Under `strict`, a name without a port allows only ports 80 and 443.
        if port == default_port && scheme != "ssh" {
            host.into()
        } else {
            format!("{host}:{port}")
        }
    } else if port.is_empty() {
        return Err(format!("`{url}` names no port; write {host}:PORT"));
    } else if scheme == "udp" {
        format!("{host}:{port}/udp")
    } else {
        format!("{host}:{port}/tcp")
    };
    if !["", "/"].contains(&path) {
        return Err(format!(
            "`{url}` has a path, which a firewall cannot see; for every path, write {entry}"
        ));
    }
    Ok(entry)
}

/// Parses a target of `revoke`. Lints are skipped, because the policy can contain a name that fails
/// them.
pub fn revoke_target(text: &str) -> Result<AccessEntry, String> {
    let text = with_protocol_joined(text);
    match text.split_once("://") {
        Some((scheme, rest)) => entry_of_url(&text, scheme, rest)?.parse(),
        None => text
            .parse()
            .map_err(|problem| lint_address_range(&text).unwrap_or(problem)),
    }
}

/// Parses a target of `allow` or `explain`.
pub fn target(text: &str) -> Result<AccessEntry, String> {
    let target = revoke_target(text)?;
    match &target {
        AccessEntry::Name(_) if text.contains("://") => lints::lint_name(&target.to_string()),
        AccessEntry::Name(_) => lints::lint_name(text),
        _ => None,
    }
    .map_or(Ok(target), Err)
}

pub fn allow_entry(text: &str) -> Result<AllowEntry, String> {
    match target(text)? {
        AccessEntry::Allow(entry) => Ok(entry),
        _ => Err(format!(
            "`{text}` is a name; it belongs in --domains, and a host on the LAN needs its address"
        )),
    }
}

/// Parses an entry of `domains`, and returns it in its stored form.
pub fn domain(text: &str) -> Result<String, String> {
    match target(text)? {
        AccessEntry::Name(entry) => Ok(entry.as_stored()),
        _ => Err(format!("`{text}` is an address; it belongs in --allow")),
    }
}

pub fn inbound(text: &str) -> Result<Inbound, String> {
    with_protocol_joined(text).parse().map_err(|problem| {
        if text.contains(':') && !text.contains(' ') {
            format!(
                "`{text}`: write the container's own port, as in 3000, 3000-3010 or '3000 from 192.168.1.20'"
            )
        } else {
            problem
        }
    })
}

/// Parses a comma-separated list of `inbound` entries.
pub fn inbound_list(text: &str) -> Result<Vec<Inbound>, String> {
    let texts = text
        .split([',', ';'])
        .map(str::trim)
        .filter(|text| !text.is_empty());
    let entries = texts.map(inbound).collect::<Result<Vec<_>, _>>()?;
    let mut from_first_open = entries.iter().skip_while(|entry| entry.from != Net::ALL);
    if let Some(open) = from_first_open.next()
        && let Some(limited) = from_first_open.find(|entry| entry.from != Net::ALL)
    {
        let from = limited.from;
        return Err(format!(
            "`from` applies to one port only, so {open} would be open to all; write '{open} from {from},{limited}', \
             or if that is intended: --inbound {open} --inbound '{limited}'"
        ));
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unambiguous_input_is_accepted() {
        for (text, entry) in [
            ("http://192.168.1.20:11434", "192.168.1.20:11434/tcp"),
            ("HTTPS://192.168.1.20/", "192.168.1.20:443/tcp"),
            ("udp://192.168.1.20:514", "192.168.1.20:514/udp"),
            ("https://API.example.org/", "api.example.org"),
            (" 192.168.1.20:53 UDP", "192.168.1.20:53/udp"),
            ("1password.com", "1password.com"),
            ("10.0.0.1.nip.io", "10.0.0.1.nip.io"),
            ("https://git.example.org:3000", "git.example.org:3000"),
            ("ssh://git.example.org", "git.example.org:22"),
            ("*.lan", "*.lan"),
            ("nas.", "nas"),
        ] {
            assert_eq!(target(text).unwrap().to_string(), entry);
        }
        assert_eq!(
            inbound("53 udp from 10.0.0.0/8").unwrap().to_string(),
            "53/udp from 10.0.0.0/8"
        );
    }

    #[test]
    fn invalid_input_is_explained() {
        for (text, expected) in [
            ("udp", "is a protocol"),
            ("8000-8010", "range of ports"),
            ("192.168.1.30-40", "range of addresses"),
            ("192.168.1.30-192.168.1.40:80", "range of addresses"),
            ("192.168.1.*", "range of addresses"),
            ("192.168.1.2o", "not an IPv4 address"),
            ("claude", "@claude"),
            (
                "https://github.com/me/repo",
                "for every path, write github.com",
            ),
            ("smb://192.168.1.20", "names no port"),
            ("http://example.org@192.168.1.20", "only the URL's host"),
        ] {
            let problem = target(text).unwrap_err();
            assert!(problem.contains(expected), "{text}: {problem}");
        }
        assert!(inbound("8080:80").unwrap_err().contains("own port"));
        assert!(
            inbound_list("80,443 from 10.0.0.1")
                .unwrap_err()
                .contains("80 would be open to all")
        );
        assert_eq!(inbound_list("443 from 10.0.0.1, 80").unwrap().len(), 2);
        assert!(revoke_target("udp").unwrap().is_name());
    }
}
