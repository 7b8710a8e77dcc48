//! The mark: a rule comment in `VMID.fw` that records that the container is guarded.
//!
//! `# [agentguard] v1 vmid=101 id=101-5f0c9a7e31b2 egress=internet added=file,options,enable,rules`
//!
//! The mark is a rule comment because the web UI preserves those but drops standalone comment
//! lines.

use std::collections::BTreeSet;
use std::fmt;

use agentguard_pve::id::Vmid;

use super::container_id::ContainerId;
use super::plan::{Egress, NetworkPlan};
use super::profile::ProfileName;

/// The prefix of the comment on every rule that agentguard manages.
pub const TAG: &str = "[agentguard]";

const INHERITED: &str = "inherited:";

/// A change that agentguard made to the file besides adding its rules, recorded so that it can be
/// undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileAddition {
    File,
    /// A line break appended to the admin's last line.
    Newline,
    Options,
    /// The line `enable: 1`.
    Enable,
    /// `enable: 0` was changed to `enable: 1`.
    One,
    Rules,
}

const ADDED: [(FileAddition, &str); 6] = [
    (FileAddition::File, "file"),
    (FileAddition::Newline, "newline"),
    (FileAddition::Options, "options"),
    (FileAddition::Enable, "enable"),
    (FileAddition::One, "one"),
    (FileAddition::Rules, "rules"),
];

/// The parsed contents of a mark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The VMID that the mark was written for. In a clone or restored backup that has not been
    /// accepted yet, this is the source's VMID.
    pub vmid: Vmid,
    /// The container's id, or `None` in a mark that 0.1.0 wrote.
    pub id: Option<ContainerId>,
    pub egress: Egress,
    /// The profile that a copy of the container inherits.
    pub profile: Option<ProfileName>,
    /// Whether `profile` is set only by the mark, and not by the container's policy section.
    /// Written as `profile=inherited:NAME`.
    pub is_inherited: bool,
    /// Whether the container is quarantined, written as `quarantine=1`.
    pub quarantined: bool,
    pub added: BTreeSet<FileAddition>,
}

/// Returns the comment text after the tag, if the line is a rule that agentguard manages.
/// `hooks/start-host` must use the same logic.
pub fn managed_rule_comment(line: &[u8]) -> Option<&[u8]> {
    let (rule, comment) = line.split_at(line.iter().position(|&b| b == b'#')?);
    let comment = comment
        .get(1..)?
        .trim_ascii_start()
        .strip_prefix(TAG.as_bytes())?;
    (!rule.trim_ascii().is_empty()).then(|| comment.trim_ascii())
}

impl Mark {
    pub fn new(id: ContainerId, plan: &NetworkPlan) -> Self {
        let NetworkPlan {
            vmid,
            egress,
            quarantined,
            ..
        } = *plan;
        Self {
            vmid,
            id: Some(id),
            egress,
            profile: None,
            is_inherited: false,
            quarantined,
            added: BTreeSet::new(),
        }
    }

    /// Finds and parses the mark in a firewall file. An error means that the container is guarded
    /// but its settings are unknown.
    pub fn find(file: &[u8]) -> Result<Option<Self>, String> {
        let is_mark =
            |comment: &&[u8]| matches!(comment, [b'v', digit, ..] if digit.is_ascii_digit());
        let mark = file
            .split(|&b| b == b'\n')
            .filter_map(managed_rule_comment)
            .find(is_mark);
        mark.map(|text| Self::parse(&String::from_utf8_lossy(text)))
            .transpose()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split_ascii_whitespace();
        // `v2` is how releases 0.2.0 and 0.3.0 marked an inherited profile. It is still read, because
        // backups contain the firewall file.
        let is_v2 = match words.next() {
            Some("v1") => false,
            Some("v2") => true,
            _ => {
                return Err(format!(
                    "the mark `{text}` was written by a newer agentguard"
                ));
            }
        };
        let fields: Vec<_> = words.filter_map(|word| word.split_once('=')).collect();
        let field = |name: &str| {
            fields
                .iter()
                .find(|(key, _)| *key == name)
                .map_or("", |(_, value)| value)
        };
        let inherited = field("profile").strip_prefix(INHERITED);
        let is_inherited = is_v2 || inherited.is_some();
        let damaged = |_| format!("the mark `{text}` is damaged");
        let is_added = |name: &str| field("added").split(',').any(|word| word == name);
        let id = match field("id") {
            "" => None,
            id => Some(id.parse().map_err(damaged)?),
        };
        let profile = match inherited.unwrap_or(field("profile")) {
            "" if !is_inherited => None,
            name => Some(name.parse().map_err(damaged)?),
        };
        Ok(Self {
            profile,
            is_inherited,
            vmid: field("vmid").parse().map_err(damaged)?,
            id,
            egress: field("egress").parse().map_err(damaged)?,
            quarantined: field("quarantine") == "1",
            added: ADDED
                .into_iter()
                .filter(|(_, name)| is_added(name))
                .map(|(added, _)| added)
                .collect(),
        })
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "v1 vmid={}", self.vmid)?;
        if let Some(id) = self.id {
            write!(f, " id={id}")?;
        }
        write!(f, " egress={}", self.egress)?;
        if let Some(profile) = &self.profile {
            let prefix = if self.is_inherited { INHERITED } else { "" };
            write!(f, " profile={prefix}{profile}")?;
        }

        if self.quarantined {
            f.write_str(" quarantine=1")?;
        }
        let added: Vec<_> = ADDED
            .into_iter()
            .filter(|(added, _)| self.added.contains(added))
            .map(|(_, name)| name)
            .collect();
        if added.is_empty() {
            Ok(())
        } else {
            write!(f, " added={}", added.join(","))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Mark;

    #[test]
    fn a_v2_mark_is_rewritten_as_v1_and_keeps_its_inherited_profile() {
        let fields = "vmid=101 id=101-000000000001 egress=allowlist";
        let old = Mark::parse(&format!("v2 {fields} profile=coding quarantine=1")).unwrap();
        assert!(old.is_inherited);
        assert_eq!(
            old.to_string(),
            format!("v1 {fields} profile=inherited:coding quarantine=1")
        );
        assert_eq!(Mark::parse(&old.to_string()).unwrap(), old);
        assert!(
            !Mark::parse(&format!("v1 {fields} profile=coding"))
                .unwrap()
                .is_inherited
        );
    }
}
