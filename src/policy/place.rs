//! The parts of the policy file.

use crate::model::profile::ProfileName;
use crate::pve::id::Vmid;

/// Where in the file a key stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Top,
    Defaults,
    Presets,
    Profile(ProfileName),
    Container(Vmid),
}

impl Place {
    /// The keys that lead to its table.
    pub(super) fn path(&self) -> Vec<String> {
        match self {
            Self::Top => Vec::new(),
            Self::Defaults => vec!["defaults".into()],
            Self::Presets => vec!["presets".into()],
            Self::Profile(name) => vec!["profile".into(), name.to_string()],
            Self::Container(vmid) => vec!["container".into(), vmid.to_string()],
        }
    }

    /// The start of the command that changes it.
    pub fn set_command(&self) -> String {
        match self {
            Self::Container(vmid) => format!("agentguard set {vmid}"),
            Self::Profile(name) => format!("agentguard set profile.{name}"),
            _ => "agentguard set defaults".into(),
        }
    }
}
