//! Parsers for sizes and durations on the command line.

use std::time::Duration;

use agentguard_plan::model::duration::parse_seconds;

/// Parses a whole number followed by a unit. `units` maps each lower-case unit name to its
/// multiplier.
fn parse_with_unit(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let (_, factor) = units.iter().find(|(name, _)| *name == unit.trim())?;
    number.parse::<u64>().ok()?.checked_mul(*factor)
}

/// Parses a non-zero duration.
pub fn duration(text: &str) -> Result<Duration, String> {
    match parse_seconds(text)? {
        0 => Err("the duration must be longer than zero".into()),
        seconds => Ok(Duration::from_secs(seconds.into())),
    }
}

/// Parses a size such as `500M` or `20GiB` into bytes. All units are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let text = text
        .strip_suffix("ib")
        .or(text.strip_suffix('b'))
        .unwrap_or(&text);
    parse_with_unit(
        text,
        &[
            ("k", 1 << 10),
            ("m", 1 << 20),
            ("g", 1 << 30),
            ("t", 1 << 40),
        ],
    )
    .ok_or("write a whole number and a unit, as in 500M or 20G".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_needs_its_unit() {
        assert_eq!(duration("30 min"), Ok(Duration::from_secs(1800)));
        assert_eq!(size("20GiB"), Ok(20 << 30));
        assert_eq!(size("5m"), Ok(5 << 20));
        for text in ["30", "", "1.5h", "-1h", "0s", "99999999999999999999s"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(size("100").is_err() && size("99999999999T").is_err());
    }
}
