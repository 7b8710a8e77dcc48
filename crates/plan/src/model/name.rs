//! DNS names, and the entries of `domains` that allow them.

use std::fmt;
use std::str::FromStr;

use super::net::serde_as_text;

/// A lowercase host name. It contains only letters, digits, `-`, `_` and dots, so it never needs
/// escaping.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DnsName(String);

impl DnsName {
    /// Builds a name from DNS labels. Returns `None` unless every label is valid in a host name; on
    /// the wire, a label may contain any byte, including a dot.
    pub fn from_labels<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let text = |label: &[u8]| {
            let is_plain = label
                .iter()
                .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(b));
            (is_plain && (1..=63).contains(&label.len()))
                .then(|| String::from_utf8_lossy(label).to_lowercase())
        };
        let labels = labels.into_iter().map(text).collect::<Option<Vec<_>>>()?;
        // Reject names that could be mistaken for an IP address or a command-line option.
        let first = labels.first()?;
        let last = labels.last()?;
        let name = labels.join(".");
        let is_name = !first.starts_with('-') && !last.bytes().all(|b| b.is_ascii_digit());
        (is_name && name.len() <= 253).then_some(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_subdomain_of(&self, parent: &Self) -> bool {
        self.0
            .strip_suffix(&parent.0)
            .is_some_and(|rest| rest.ends_with('.'))
    }
}

impl FromStr for DnsName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let labels = text.strip_suffix('.').unwrap_or(text).split('.');
        Self::from_labels(labels.map(str::as_bytes)).ok_or_else(|| match text {
            _ if text.contains("://") => format!("`{text}` is a URL; write only its host name"),
            _ if text.parse::<std::net::IpAddr>().is_ok() => {
                format!("`{text}` is an address; it belongs in `allow`")
            }
            _ if text.contains([':', '/']) => {
                format!("`{text}` has a path or a bad port; write NAME or NAME:PORT, or for a host on the LAN its ADDR:PORT")
            }
            _ if text.contains('*') => format!("`{text}`: a wildcard must be the first label, as in *.example.org"),
            _ if !text.is_ascii() => format!("`{text}` is not ASCII; write its xn-- form"),
            _ => format!("`{text}` is not a name such as api.example.org"),
        })
    }
}

impl fmt::Display for DnsName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(DnsName);

/// A pattern in `domains` that matches host names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Domain {
    Exact(DnsName),
    /// `*.NAME`: every subdomain of NAME at any depth, but not NAME itself.
    Subdomains(DnsName),
    /// `NAME:PORT` or `*.NAME:PORT`: only that TCP port.
    WithPort(Box<Domain>, u16),
}

impl Domain {
    pub fn without_port(&self) -> &Self {
        if let Self::WithPort(names, _) = self {
            names
        } else {
            self
        }
    }

    pub fn port(&self) -> Option<u16> {
        if let Self::WithPort(_, port) = self {
            Some(*port)
        } else {
            None
        }
    }

    pub fn matches(&self, name: &DnsName) -> bool {
        match self {
            Self::Exact(exact) => exact == name,
            Self::Subdomains(parent) => name.is_subdomain_of(parent),
            Self::WithPort(names, _) => names.matches(name),
        }
    }

    /// Returns whether this entry allows everything that `other` does. An entry without a port does
    /// not cover one with a port, because under `strict` it allows only ports 80 and 443.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::WithPort(base, port), Self::WithPort(names, other_port)) => {
                port == other_port && base.covers(names)
            }
            (Self::WithPort(..), _) | (_, Self::WithPort(..)) => false,
            (_, Self::Exact(name)) => self.matches(name),
            (_, Self::Subdomains(parent)) => {
                self == other
                    || matches!(self, Self::Subdomains(ancestor) if parent.is_subdomain_of(ancestor))
            }
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [this, other] = [self, other].map(Self::without_port);
        this.covers(other) || other.covers(this)
    }
}

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some((names, port)) = text.split_once(':')
            && let Ok(port @ 1..) = port.strip_suffix("/tcp").unwrap_or(port).parse()
        {
            return Ok(Self::WithPort(Box::new(names.parse()?), port));
        }
        match (text, text.strip_prefix("*.")) {
            ("*", _) => Err("`*` would allow every name; for that, set egress = \"learn\"".into()),
            (_, Some(parent)) => parent.parse().map(Self::Subdomains),
            (name, None) => name.parse().map(Self::Exact),
        }
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Subdomains(parent) => write!(f, "*.{parent}"),
            Self::WithPort(names, port) => write!(f, "{names}:{port}"),
        }
    }
}

serde_as_text!(Domain);
