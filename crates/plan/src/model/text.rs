//! Escaping and formatting of text from users and guests, for safe display.

use std::fmt::Display;
use std::path::Path;

use super::credentials::{self, Confidence};

/// The length in bytes at which text is truncated. No message needs more, and a syslog datagram
/// holds little more.
const MAX_LENGTH: usize = 2000;

/// Escapes and truncates text to a single line that cannot move the cursor, start another log line
/// or change the text direction.
pub fn sanitize(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if escaped.len() >= MAX_LENGTH {
            escaped.push_str("...");
            break;
        }
        push_escaped(&mut escaped, c);
    }
    escaped
}

/// Like [`sanitize`], for logs and mail. Also redacts credentials, which may be quoted from a
/// container's config.
pub fn sanitize_for_log(text: &str) -> String {
    sanitize(&credentials::redact(text, Confidence::Certain))
}

fn push_escaped(escaped: &mut String, c: char) {
    let is_invisible = matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
    if c.is_control() || is_invisible {
        escaped.extend(c.escape_default());
    } else {
        escaped.push(c);
    }
}

/// Escapes a line of a file, but keeps its tabs. The line is never truncated, because its end may
/// be what matters.
pub fn escape_line(line: &str) -> String {
    let mut escaped = String::new();
    for c in line.chars() {
        if c == '\t' {
            escaped.push(c)
        } else {
            push_escaped(&mut escaped, c)
        }
    }
    escaped
}

/// Escapes a file name or path. Different byte sequences always produce different output.
pub fn escape_path(path: &[u8]) -> String {
    let mut escaped = String::new();
    for chunk in path.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c == '\\' {
                escaped.push_str(r"\\")
            } else {
                push_escaped(&mut escaped, c)
            }
        }
        escaped.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    escaped
}

/// Calls [`escape_path`] with the bytes of a path.
pub fn display_path(path: &Path) -> String {
    escape_path(path.as_os_str().as_encoded_bytes())
}

/// Quotes text as a single shell word, for commands that the admin will paste.
pub fn shell_quote(text: &str) -> String {
    let safe = !text.is_empty()
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_.,:/=@+".contains(&b));
    if safe {
        return text.into();
    }
    if text
        .chars()
        .all(|c| sanitize(&c.to_string()) == c.to_string())
    {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    // Use `$'...'` quoting, so that the word is unchanged by `sanitize`.
    format!("$'{}'", text.as_bytes().escape_ascii())
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Joins items with commas and no spaces, for use as the value of an option.
pub fn join_commas<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

/// Formats a number with a singular or plural noun: `1 packet`, `2 packets`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_visible() {
        assert_eq!(
            sanitize("a\x1b[2J\nTASK OK\u{202e}é"),
            r"a\u{1b}[2J\nTASK OK\u{202e}é"
        );
        assert!(sanitize(&"x".repeat(100_000)).len() < 2100);
    }

    #[test]
    fn different_paths_look_different() {
        assert_eq!(escape_path(b"a\nb\xff\x1b"), r"a\nb\xff\u{1b}");
        assert_eq!(escape_path(br"a\nb"), r"a\\nb");
    }

    #[test]
    fn a_shell_word_cannot_break_out() {
        assert_eq!(shell_quote("local:snippets/a.sh"), "local:snippets/a.sh");
        assert_eq!(shell_quote("a'; reboot"), r"'a'\''; reboot'");
    }
}
