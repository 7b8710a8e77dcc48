//! The hosts that a request tells the API to contact.

use std::collections::BTreeSet;

const MAX_HOSTS: usize = 128;
/// The maximum length of a DNS name with a port.
const MAX_AUTHORITY: usize = 259;

/// A set of hosts, each written like an entry of `domains`: `NAME:PORT`, or `*.NAME:PORT` for all
/// subdomains.
#[derive(Debug, Default)]
pub struct Hosts(BTreeSet<String>);

/// Returns the name and the port of an HTTP or HTTPS URL, but only if every URL parser would agree
/// on them.
///
/// Parsers disagree about user information, backslashes, whitespace, percent-encoding and non-ASCII
/// names, so the authority may contain none of those.
pub fn authority(url: &str) -> Option<(String, u16)> {
    let (scheme, rest) = url.split_once("://")?;
    let default_port = match scheme.to_ascii_lowercase().as_str() {
        "https" => 443,
        "http" => 80,
        _ => return None,
    };
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let is_ambiguous = !path.starts_with('/') && path.contains('@');
    if is_ambiguous || authority.len() > MAX_AUTHORITY || url.contains(char::is_control) {
        return None;
    }
    let (name, port) = match authority.split_once(':') {
        Some((name, port)) if port.bytes().all(|b| b.is_ascii_digit()) => {
            (name, port.parse().ok()?)
        }
        Some(_) => return None,
        None => (authority, default_port),
    };
    let name = name.strip_suffix('.').unwrap_or(name);
    let is_label = |label: &str| {
        !label.is_empty()
            && label
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    // A numeric last label makes it an IPv4 address, in decimal, octal or hexadecimal.
    let is_address = name
        .rsplit('.')
        .next()?
        .starts_with(|c: char| c.is_ascii_digit());
    (name.split('.').all(is_label) && !is_address).then(|| (name.to_ascii_lowercase(), port))
}

impl Hosts {
    fn insert(&mut self, entry: String) -> Result<(), String> {
        self.0.insert(entry);
        if self.0.len() > MAX_HOSTS {
            return Err(format!("a request may name at most {MAX_HOSTS} hosts"));
        }
        Ok(())
    }

    pub fn add_url(&mut self, url: &str) -> Result<(), String> {
        let (name, port) = authority(url).ok_or(
            "the request has a URL whose host cannot be checked; write it as https://NAME/PATH, \
             with a name from `domains`",
        )?;
        self.insert(format!("{name}:{port}"))
    }

    /// Adds an entry of a tool's `allowed_domains`, which includes its subdomains and may have a
    /// path.
    pub fn add_domain(&mut self, domain: &str) -> Result<(), String> {
        let (name, port) = authority(&format!("https://{domain}"))
            .ok_or("each entry of a tool's `allowed_domains` must be a plain host name")?;
        self.insert(format!("{name}:{port}"))?;
        self.insert(format!("*.{name}:{port}"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_entries(self) -> Vec<String> {
        self.0.into_iter().collect()
    }
}
