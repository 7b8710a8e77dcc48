//! The sections of the policy file, and their keys.

use std::fmt;
use std::str::FromStr;

use agentguard_pve::id::Vmid;

use crate::command;
use crate::model::fix::CommandLine;
use crate::model::net::serde_as_text;
use crate::model::profile::ProfileName;

pub(super) const TOP_KEYS: &[&str] = &[
    "admins",
    "lockout",
    "defaults",
    "profile",
    "container",
    "presets",
];
pub(super) const SECTION_KEYS: &[&str] = &[
    "egress",
    "blocked",
    "domains",
    "allow",
    "deny",
    "public",
    "gateway",
    "dns",
    "inbound",
    "waive",
    "secrets",
    "snapshots",
    "snapshot_interval",
    "keep",
    "chain",
];

/// Identifies a section of the policy file, or its top level.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SectionPath {
    Top,
    Defaults,
    Presets,
    Profile(ProfileName),
    Container(Vmid),
}

impl SectionPath {
    /// Returns the TOML key path of the section's table.
    pub(super) fn path(&self) -> Vec<String> {
        match self {
            Self::Top => Vec::new(),
            Self::Defaults => vec!["defaults".into()],
            Self::Presets => vec!["presets".into()],
            Self::Profile(name) => vec!["profile".into(), name.to_string()],
            Self::Container(vmid) => vec!["container".into(), vmid.to_string()],
        }
    }

    /// Returns the `set` command that changes this section, without options.
    pub fn set_command(&self) -> CommandLine {
        match self {
            Self::Container(vmid) => command!["agentguard", "set", vmid],
            Self::Profile(name) => command!["agentguard", "set", format!("profile.{name}")],
            _ => command!["agentguard", "set", "defaults"],
        }
    }
}

/// Formats the path as in a section header, without the brackets.
impl fmt::Display for SectionPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.path().join("."))
    }
}

impl FromStr for SectionPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.split_once('.')) {
            ("", _) => Ok(Self::Top),
            ("defaults", _) => Ok(Self::Defaults),
            ("presets", _) => Ok(Self::Presets),
            (_, Some(("profile", name))) => name.parse().map(Self::Profile),
            (_, Some(("container", vmid))) => vmid.parse().map(Self::Container),
            _ => Err("the policy has no such section".into()),
        }
    }
}

serde_as_text!(SectionPath);
