//! The value of the `snapshot_interval` key.

use std::fmt;
use std::str::FromStr;

use crate::model::duration::{format_seconds, parse_seconds};

/// The shortest interval. Each snapshot briefly freezes the container and locks its config.
const MIN_SECONDS: u32 = 15 * 60;

/// How often a running container is snapshotted, ordered from the strongest protection to the
/// weakest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SnapshotInterval {
    Seconds(u32),
    #[default]
    Off,
}

impl FromStr for SnapshotInterval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let duration = match text.to_lowercase().as_str() {
            "off" => return Ok(Self::Off),
            "hourly" => "1h",
            "daily" => "1d",
            "weekly" => "1w",
            _ => text,
        };
        let seconds = parse_seconds(duration).map_err(|problem| format!("{problem}, or `off`"))?;
        if seconds < MIN_SECONDS {
            let minimum = format_seconds(MIN_SECONDS);
            return Err(format!(
                "`{text}` is too short; write at least {minimum} (minutes), or `off`"
            ));
        }
        Ok(Self::Seconds(seconds))
    }
}

impl fmt::Display for SnapshotInterval {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Seconds(seconds) => f.write_str(&format_seconds(*seconds)),
            Self::Off => f.write_str("off"),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::policy::{EffectivePolicy, Policy};
    use crate::testing::samples::vmid;

    fn parse(section: &str) -> Policy {
        let file = format!("[defaults]\nsnapshot_interval = '1d'\n[container.101]\n{section}");
        Policy::parse(file.as_bytes())
    }

    fn effective(section: &str) -> EffectivePolicy {
        assert_eq!(parse(section).errors(vmid()), []);
        parse(section).effective(vmid())
    }

    #[test]
    fn a_section_overrides_the_default() {
        for (section, seconds, is_looser) in [
            ("", Some(86_400), false),
            ("snapshot_interval = '15m'", Some(900), false),
            ("snapshot_interval = 'Weekly'", Some(604_800), true),
            ("snapshot_interval = 'off'", None, true),
            ("snapshots = 'off'", None, true),
        ] {
            let policy = effective(section);
            assert_eq!(policy.snapshot_interval_seconds(), seconds, "{section}");
            assert_eq!(policy.is_looser_than(&effective("")), is_looser);
        }
    }

    #[test]
    fn an_ambiguous_or_tiny_interval_is_an_error() {
        for (value, cause) in [
            ("24", "lacks a unit"),
            ("'1M'", "months"),
            ("'14m'", "too short"),
            ("'0d'", "too short"),
        ] {
            let errors = parse(&format!("snapshot_interval = {value}")).errors(vmid());
            assert!(errors[0].message.contains(cause), "{errors:?}");
            let fix = errors[0].fix.as_ref().unwrap().to_string();
            assert!(fix.contains("--snapshot-interval"), "{fix}");
        }
    }
}
