//! Propagates changes in one container's section to the section of a container that follows it.
//!
//! Only the changes are propagated, so the follower keeps its own additions, such as those from
//! `run --allow`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Vmid;

use super::edit::Editor;
use super::flat::Outline;
use super::section_path::SectionPath;
use super::setting::SettingValue;

/// The keys that are not propagated, because they identify the container or concern only its own
/// snapshots.
const NOT_FOLLOWED: [&str; 3] = ["id", "hostname", "snapshots"];
/// The lists that replace the default list instead of adding to it. For these, an empty list
/// differs from a missing one.
const REPLACING: [&str; 3] = ["inbound", "dns", "secrets"];

/// The settings of a container's own section that its copies follow.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SectionSettings(BTreeMap<String, SettingValue>);

fn entries(value: Option<&SettingValue>) -> &[String] {
    match value {
        Some(SettingValue::List(entries)) => entries,
        _ => &[],
    }
}

impl SectionSettings {
    /// Reads a section's settings. `section` is `None` for a container without its own section.
    /// Returns `None` if the file is not valid TOML.
    pub fn of(file: &[u8], section: Option<Vmid>) -> Option<Self> {
        let mut settings = Outline::of(file)?.settings(&[]);
        settings
            .retain(|setting| Some(&setting.place) == section.map(SectionPath::Container).as_ref());
        settings.retain(|setting| !NOT_FOLLOWED.contains(&setting.key.as_str()));
        Some(Self(
            settings
                .into_iter()
                .map(|setting| (setting.key, setting.value))
                .collect(),
        ))
    }

    /// Adds a profile that is set only by the container's mark. A mark never grants secrets.
    pub fn with_inherited_profile(mut self, name: String, has_secrets: bool) -> Self {
        self.0
            .entry("profile".into())
            .or_insert(SettingValue::One(name));
        if has_secrets {
            self.0
                .entry("secrets".into())
                .or_insert(SettingValue::List(Vec::new()));
        }
        self
    }

    /// Applies the differences between `self` and `new` to the editor's section.
    pub fn apply_changes(&self, new: &Self, editor: &mut Editor) -> Result<(), String> {
        let added_keys = new.0.keys().filter(|key| !self.0.contains_key(*key));
        for key in self.0.keys().chain(added_keys) {
            let (before, after) = (self.0.get(key), new.0.get(key));
            let is_replacing = REPLACING.contains(&key.as_str());
            match (before, after) {
                _ if before == after => {}
                (_, Some(SettingValue::One(text))) => editor.set(key, text)?,
                (Some(SettingValue::One(_)), None) => editor.unset(key),
                (_, None) if is_replacing => editor.unset(key),
                (_, Some(SettingValue::List(list)))
                    if is_replacing && (before.is_none() || !editor.has(key)) =>
                {
                    editor.set_list(key, list)?;
                }
                _ => {
                    let (before, after) = (entries(before), entries(after));
                    let is_in =
                        |list: &[String], entry: &str| list.iter().any(|item| item == entry);
                    editor.remove(key, |entry| is_in(before, entry) && !is_in(after, entry));
                    let present = editor.entries(key).unwrap_or_default();
                    for entry in after
                        .iter()
                        .filter(|entry| !is_in(before, entry) && !is_in(&present, entry))
                    {
                        editor.push(key, entry)?;
                    }
                    // An empty list would differ from the source's missing one for good.
                    if !new.0.contains_key(key) && present.is_empty() {
                        editor.unset(key);
                    }
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::vmid;

    fn file(section: &str) -> Vec<u8> {
        format!("[container.101]\n{}", section.replace("; ", "\n")).into_bytes()
    }

    fn settings(file: &[u8]) -> SectionSettings {
        SectionSettings::of(file, Some(vmid())).unwrap()
    }

    #[test]
    fn a_follower_gets_the_changes_and_keeps_its_own_settings() {
        for [old, new, follower, expected] in [
            [
                "allow = ['10.0.0.1']",
                "",
                "allow = ['10.0.0.1', '10.0.0.2']",
                "allow = ['10.0.0.2']",
            ],
            [
                "",
                "domains = ['a.example']",
                "egress = 'none'",
                "egress = 'none'; domains = ['a.example']",
            ],
            [
                "egress = 'learn'",
                "egress = 'strict'",
                "egress = 'none'",
                "egress = 'strict'",
            ],
            [
                "egress = 'strict'; secrets = ['a']",
                "",
                "egress = 'strict'; secrets = ['a']",
                "",
            ],
            [
                "secrets = ['a']",
                "secrets = []",
                "secrets = ['a']",
                "secrets = []",
            ],
            [
                "temporary = ['a.example until 2026-03-01T14:30:00Z']",
                "",
                "temporary = ['a.example until 2026-03-01T14:30:00Z']",
                "",
            ],
            ["", "inbound = []", "", "inbound = []"],
            [
                "inbound = [22]",
                "inbound = [22, 80]",
                "inbound = []",
                "inbound = [80]",
            ],
        ] {
            let mut editor = Editor::open(&file(follower), vmid(), None).unwrap();
            settings(&file(old))
                .apply_changes(&settings(&file(new)), &mut editor)
                .unwrap();
            assert_eq!(
                settings(&editor.finish()),
                settings(&file(expected)),
                "{old} to {new}"
            );
        }
    }
}
