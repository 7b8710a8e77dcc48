//! Parses and formats durations, for the policy and the command line.

/// Each unit's length in seconds and its names, longest unit first.
const UNITS: [(u32, &[&str]); 5] = [
    (604_800, &["w", "wk", "wks", "week", "weeks"]),
    (86_400, &["d", "day", "days"]),
    (3600, &["h", "hr", "hrs", "hour", "hours"]),
    (60, &["m", "min", "mins", "minute", "minutes"]),
    (1, &["s", "sec", "secs", "second", "seconds"]),
];

/// Splits `text` after its leading characters that satisfy `belongs`, and trims the rest.
fn split_leading(text: &str, belongs: fn(char) -> bool) -> (&str, &str) {
    let (head, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
    (head, rest.trim_start())
}

/// Parses a duration such as `90m`, `1 day` or `1h30m` into seconds. Months and years are refused,
/// because their length varies.
pub fn parse_seconds(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let refuse = |problem: &str| {
        format!("`{text}` {problem}; write a whole number and a unit, as in 90m, 12h or 1d")
    };
    let mut rest = text;
    let mut total = 0_u32;
    let mut previous_unit = u32::MAX;
    loop {
        let (number, after_number) = split_leading(rest, |c| c.is_ascii_digit());
        let (name, after_unit) = split_leading(after_number, char::is_alphabetic);
        if number.is_empty() {
            return Err(refuse("is not a duration"));
        }
        if after_number.is_empty() {
            return Err(refuse("lacks a unit"));
        }
        // systemd reads `M` as months.
        if name == "M" {
            return Err(refuse("could mean minutes or months"));
        }
        let name = name.to_lowercase();
        let unit = UNITS
            .iter()
            .find(|(unit, names)| *unit < previous_unit && names.contains(&name.as_str()));
        let Some(&(unit, _)) = unit else {
            return Err(refuse(
                "is not a duration in whole weeks, days, hours, minutes or seconds",
            ));
        };
        let part = number.parse::<u32>().ok().and_then(|n| n.checked_mul(unit));
        total = part
            .and_then(|part| total.checked_add(part))
            .ok_or_else(|| format!("`{text}` is too long; write a shorter duration"))?;
        if after_unit.is_empty() {
            return Ok(total);
        }
        (rest, previous_unit) = (after_unit, unit);
    }
}

/// Formats a duration in the longest unit that divides it, such as `90m` or `1d`.
pub fn format_seconds(seconds: u32) -> String {
    UNITS
        .iter()
        .find(|(unit, _)| seconds >= *unit && seconds.is_multiple_of(*unit))
        .map_or("0s".into(), |(unit, names)| {
            format!("{}{}", seconds / unit, names[0])
        })
}

/// Formats the time until a deadline in at most two units, such as `59m 30s` or `2d 3h`.
pub fn format_remaining(seconds: i64) -> String {
    let mut rest = seconds.max(0);
    let mut parts = Vec::new();
    let units = UNITS[1..]
        .iter()
        .map(|(unit, names)| (i64::from(*unit), names[0]));
    for (unit, name) in units.skip_while(|(unit, _)| *unit > seconds.max(1)).take(2) {
        if rest >= unit || parts.is_empty() {
            parts.push(format!("{}{name}", rest / unit));
        }
        rest %= unit;
    }
    parts.join(" ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn common_spellings_are_accepted() {
        for (expected, texts) in [
            (86_400, &["1d", "1 day", " 1D ", "24 Hours", "1\u{a0}d"][..]),
            (5400, &["90m", "90 min", "1h30m", "1 hour 30 minutes"]),
            (1_209_600, &["2w", "2 weeks", "14 days"]),
        ] {
            for text in texts {
                assert_eq!(parse_seconds(text), Ok(expected), "{text}");
            }
        }
    }

    #[test]
    fn an_error_names_its_cause() {
        for (cause, texts) in [
            ("lacks a unit", &["30", "1h30"][..]),
            ("minutes or months", &["1M", "90 M"]),
            ("in whole", &["1.5h", "1,5h", "1 month", "1:30", "1h 1h"]),
            ("not a duration", &["", "d", "-1h", "1d!", "١d"]),
            ("too long", &["99999999999s", "9999w", "7101w 6d"]),
        ] {
            for text in texts {
                let error = parse_seconds(text).unwrap_err();
                assert!(error.contains(cause), "{error}");
            }
        }
    }

    #[test]
    fn the_time_left_has_at_most_two_units() {
        assert_eq!(
            [-5, 59, 3570, 3600, 3661, 2_592_000].map(format_remaining),
            ["0s", "59s", "59m 30s", "1h", "1h 1m", "30d"]
        );
    }

    proptest! {
        #[test]
        fn a_formatted_duration_parses_back(count in 0..7000_u32, index in 0..UNITS.len()) {
            let seconds = count * UNITS[index].0;
            prop_assert_eq!(parse_seconds(&format_seconds(seconds)), Ok(seconds));
        }
    }
}
