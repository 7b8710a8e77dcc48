//! The entries of `domains`, and the presets that they can refer to.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::lints;
use crate::model::name::Domain;
use crate::model::text::join;

pub(super) const BUILTIN_TOML: &str = include_str!("../../../../packaging/presets.toml");

/// An entry of `domains`: a domain pattern or a preset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DomainEntry {
    Domain(Domain),
    /// A preset's name, without the leading `@`.
    Preset(String),
}

pub(super) fn parse_preset_name(text: &str) -> Result<String, String> {
    let is_plain = text
        .bytes()
        .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    if !is_plain || !(1..=40).contains(&text.len()) {
        return Err(format!(
            "`{text}` is not a valid preset name; use up to 40 letters, digits, - and _"
        ));
    }
    Ok(text.into())
}

impl DomainEntry {
    /// Returns the text to store in the policy file. A name that would trigger a lint gets a
    /// trailing dot, which marks it as intentional.
    pub fn as_stored(&self) -> String {
        let text = self.to_string();
        if lints::lint_name(&text).is_some() {
            text + "."
        } else {
            text
        }
    }
}

impl FromStr for DomainEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_prefix('@') {
            Some(name) => parse_preset_name(name).map(Self::Preset),
            None => text.parse().map(Self::Domain),
        }
    }
}

impl fmt::Display for DomainEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Domain(domain) => domain.fmt(f),
            Self::Preset(name) => write!(f, "@{name}"),
        }
    }
}

/// The built-in and admin-defined presets. The admin's take precedence, so that a new release
/// cannot change their meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Presets(pub BTreeMap<String, Vec<Domain>>);

impl Presets {
    pub fn parse_entry(&self, text: &str) -> Result<DomainEntry, String> {
        match text.parse()? {
            DomainEntry::Preset(name) if !self.0.contains_key(&name) => {
                let known = join(self.0.keys().map(|name| format!("@{name}")));
                Err(format!(
                    "there is no preset @{name}; define it under [presets], or use one of {known}"
                ))
            }
            entry => Ok(entry),
        }
    }

    pub fn size_of(&self, entry: &DomainEntry) -> usize {
        if let DomainEntry::Preset(name) = entry {
            self.0.get(name).map_or(0, Vec::len)
        } else {
            1
        }
    }

    pub fn expand(&self, entry: &DomainEntry) -> Vec<Domain> {
        match entry {
            DomainEntry::Domain(domain) => vec![domain.clone()],
            DomainEntry::Preset(name) => self.0.get(name).cloned().unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::model::name::{DnsName, Domain};
    use crate::model::text::join;
    use crate::policy::{AccessEntry, Policy};
    use crate::testing::samples::{STATIC, plan, vmid};

    const ALLOWLIST: &str = "[defaults]\negress = 'allowlist'\n";

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_name() {
        let plan = plan(
            STATIC,
            &format!("{ALLOWLIST}domains = ['*.Example.org.', 'example.net']"),
        );
        let allows = |name: &str| plan.allows_name(&name.parse().unwrap());
        assert!(
            ["a.example.org", "A.b.example.org", "example.net"]
                .into_iter()
                .all(allows)
        );
        assert!(
            ![
                "example.org",
                "badexample.org",
                "a.example.org.evil.test",
                "a.example.net"
            ]
            .into_iter()
            .any(allows)
        );
    }

    #[test]
    fn labels_with_invalid_characters_are_rejected() {
        assert_eq!(DnsName::from_labels([&b"a.example"[..], b"org"]), None);
        assert_eq!(DnsName::from_labels([&b"a\x1b[2J"[..], b"org"]), None);
        assert_eq!(DnsName::from_labels([&b"--inbound"[..], b"org"]), None);
    }

    #[test]
    fn errors_in_a_domain_are_explained() {
        for (text, expected) in [
            ("https://example.org/x", "URL"),
            ("example.org:0", "port"),
            ("198.51.100.7", "belongs in `allow`"),
            ("*", "learn"),
            ("a.*.org", "must be the first label"),
            ("bücher.example", "xn--"),
            ("a..org", "not a name"),
            ("", "not a name"),
        ] {
            assert!(
                text.parse::<Domain>().unwrap_err().contains(expected),
                "{text}"
            );
        }
        assert!(
            "192.168.1.300"
                .parse::<AccessEntry>()
                .unwrap_err()
                .contains("IPv4")
        );
        assert!(
            "from"
                .parse::<AccessEntry>()
                .unwrap_err()
                .contains("in quotes")
        );
        assert!("1password.com".parse::<AccessEntry>().unwrap().is_name());
    }

    #[test]
    fn presets_are_expanded_and_the_admins_take_precedence() {
        let domains = |presets: &str| {
            join(
                plan(
                    STATIC,
                    &format!("{ALLOWLIST}domains = ['@codex']\n{presets}"),
                )
                .domains,
            )
        };
        assert_eq!(
            domains(""),
            "ab.chatgpt.com, api.openai.com, auth.openai.com, chatgpt.com"
        );
        assert_eq!(
            domains("[presets]\ncodex = ['*.example.org']"),
            "*.example.org"
        );
        let all = plan(
            STATIC,
            &format!("{ALLOWLIST}domains = ['@claude', '@gemini', '@copilot', '@github']"),
        );
        assert_eq!(all.domains.len(), 20);
        let vscode = plan(STATIC, &format!("{ALLOWLIST}domains = ['@vscode']"));
        assert_eq!(vscode.domains.len(), 2);
        let error = |text: &str| {
            Policy::parse(text.as_bytes())
                .errors(vmid())
                .remove(0)
                .message
        };
        assert!(error("[container.101]\ndomains = ['@cluade']").contains("@claude, @codex"));
        assert!(error("[presets]\nall = ['@claude']").contains("cannot name another"));
        let huge = format!(
            "[presets]\na = {:?}\n[defaults]\ndomains = {:?}",
            vec!["a.example"; 512],
            vec!["@a"; 5]
        );
        assert!(error(&huge).contains("2048 names at most"));
    }
}
