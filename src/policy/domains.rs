//! The entries of `domains`, and the presets that they can name.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::model::name::Domain;
use crate::model::text::join;

pub(super) const SHIPPED: &str = include_str!("../../packaging/presets.toml");

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DomainEntry {
    Domain(Domain),
    /// Without its `@`.
    Preset(String),
}

pub(super) fn parse_preset_name(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    if !is_plain || !(1..=40).contains(&text.len()) {
        return Err(format!("`{text}` is no name for a preset; use up to 40 letters, digits, - and _"));
    }
    Ok(text.into())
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

/// The shipped ones, and the admin's. The admin's win, so that a new release cannot change their meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Presets(pub BTreeMap<String, Vec<Domain>>);

impl Presets {
    pub fn parse_entry(&self, text: &str) -> Result<DomainEntry, String> {
        match text.parse()? {
            DomainEntry::Preset(name) if !self.0.contains_key(&name) => {
                let known = join(self.0.keys().map(|name| format!("@{name}")));
                Err(format!("there is no preset @{name}; define it under [presets], or use one of {known}"))
            }
            entry => Ok(entry),
        }
    }

    pub fn size_of(&self, entry: &DomainEntry) -> usize {
        if let DomainEntry::Preset(name) = entry { self.0.get(name).map_or(0, Vec::len) } else { 1 }
    }

    pub fn expand(&self, entry: &DomainEntry) -> Vec<Domain> {
        match entry {
            DomainEntry::Domain(domain) => vec![domain.clone()],
            DomainEntry::Preset(name) => self.0.get(name).cloned().unwrap_or_default(),
        }
    }
}
