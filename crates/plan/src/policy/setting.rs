//! A single setting of the policy file.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::section_path::SectionPath;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SettingValue {
    One(String),
    List(Vec<String>),
}

/// One `key = value` of the policy file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    #[serde(rename = "section")]
    pub place: SectionPath,
    pub key: String,
    pub value: SettingValue,
}

impl Setting {
    /// Returns the section and key, which identify the setting regardless of its value.
    pub(super) fn path(&self) -> (&SectionPath, &str) {
        (&self.place, &self.key)
    }

    /// Returns whether the setting identifies the container that its section belongs to.
    pub fn identifies_owner(&self) -> bool {
        matches!(self.place, SectionPath::Container(_)) && ["id", "hostname"].contains(&&*self.key)
    }

    /// Returns whether this setting is `old` with its number truncated.
    pub(super) fn is_truncated_from(&self, old: &Self) -> bool {
        let (SettingValue::One(number), SettingValue::One(whole)) = (&self.value, &old.value)
        else {
            return false;
        };
        self.key == "keep"
            && self.path() == old.path()
            && number != whole
            && whole.starts_with(number)
    }

    /// Returns whether a container can be less protected when this setting is missing.
    pub fn can_restrict(&self) -> bool {
        let keys = [
            "egress",
            "profile",
            "deny",
            "inbound",
            "dns",
            "gateway",
            "secrets",
            "snapshots",
            "snapshot_interval",
            "keep",
            "chain",
        ];
        self.place == SectionPath::Presets || self.identifies_owner() || keys.contains(&&*self.key)
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.place {
            SectionPath::Top => write!(f, "`{}`", self.key),
            _ => write!(f, "`{}` in [{}]", self.key, self.place),
        }
    }
}
