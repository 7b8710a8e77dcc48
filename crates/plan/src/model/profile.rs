//! The name of a `[profile.NAME]`.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

/// A profile name. It needs no quoting in a rule comment, in TOML or in a shell.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ProfileName(String);

impl FromStr for ProfileName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        if !is_plain || !text.starts_with(|c: char| c.is_ascii_alphanumeric()) || text.len() > 40 {
            return Err(format!(
                "`{text}` is not a valid profile name; use up to 40 letters, digits, - and _"
            ));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
