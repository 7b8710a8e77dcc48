//! The name by which an SSH client addresses a sandbox.

use std::fmt;
use std::str::FromStr;

use agentguard_admin::hostname;
use agentguard_pve::id::Vmid;

pub(super) const SUFFIX: &str = ".agentguard";
const MAX_HOSTNAME: usize = 255;

/// A host of the form `HOSTNAME.agentguard` or `VMID.agentguard`, in lowercase.
#[derive(Clone, Debug)]
pub struct SandboxHost(String);

impl SandboxHost {
    /// Returns the hostname or VMID, without the suffix.
    pub(super) fn name(&self) -> &str {
        &self.0
    }
}

impl FromStr for SandboxHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = |name: &str| {
            name.len() <= MAX_HOSTNAME && (hostname::is_valid(name) || name.parse::<Vmid>().is_ok())
        };
        match text.to_ascii_lowercase().strip_suffix(SUFFIX) {
            Some(name) if is_valid(name) => Ok(Self(name.into())),
            _ => Err("expected HOSTNAME.agentguard or VMID.agentguard"),
        }
    }
}

impl fmt::Display for SandboxHost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{SUFFIX}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_hostname_or_a_vmid_with_the_suffix() {
        for (text, name) in [
            ("Claude.agentguard", "claude"),
            ("dev.example.org.agentguard", "dev.example.org"),
            ("101.agentguard", "101"),
        ] {
            assert_eq!(text.parse::<SandboxHost>().unwrap().name(), name);
        }
        assert!("claude".parse::<SandboxHost>().is_err());
        for name in ["", "-x", "*", "a,b", "a b", "a;b", "a\nb", &"a".repeat(256)] {
            let text = format!("{name}{SUFFIX}");
            assert!(text.parse::<SandboxHost>().is_err(), "{text}");
        }
    }
}
