//! Parses whitespace, booleans and lists as Proxmox does in all of its config files.

/// Matches Perl's `\s` on bytes. Unlike Rust's ASCII whitespace, this includes the vertical tab.
pub fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

pub fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    }
}

/// Splits a list whose items are separated by whitespace, commas or semicolons.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| c == ',' || c == ';' || is_space(c))
        .filter(|item| !item.is_empty())
}
