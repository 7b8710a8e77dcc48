//! Recognises API keys and passwords that were pasted in the wrong place, so that they are never
//! printed or logged.

use std::ops::Range;

/// The text that replaces a credential in a message.
pub const REDACTED: &str = "[redacted]";

/// Explains why a value is refused, without quoting it.
pub const NOT_SHOWN: &str = "it looks like an API key or a password, so it is not shown";

/// Prefixes that only keys have. They match in any letter case, because some parsers lower-case
/// their input.
const DISTINCT_PREFIXES: &[&str] = &[
    "sk-ant-",
    "sk-proj-",
    "sk-svcacct-",
    "sk-admin-",
    "sk-or-",
    "sk_live_",
    "sk_test_",
    "aizasy",
    "ya29.",
    "gocspx-",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "github_pat_",
    "glpat-",
    "gldt-",
    "glrt-",
    "glptt-",
    "xoxb-",
    "xoxp-",
    "tskey-",
    "eyjhbgci",
];
/// Prefixes that an ordinary name may also have. They match only if a long run of letters and
/// digits follows.
const SHORT_PREFIXES: &[&str] = &["sk-", "hf_", "npm_", "AIza", "AKIA", "ASIA", "eyJ"];
/// The endings of variable names whose value is a credential, as in `DB_PASSWORD=...`.
const VARIABLE_ENDINGS: &[&str] = &[
    "KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "_PASS", "_PAT",
];
/// The minimum length of random text. Anything shorter cannot be distinguished from a name.
const MIN_RANDOM: usize = 20;
/// The length of the shortest word that any check in this module matches: a four-letter prefix and
/// twelve characters.
const MIN_KEY: usize = 16;

/// The level of evidence required for text to count as a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confidence {
    /// The text matches a provider's key format, is a password in a URL, or assigns a variable
    /// whose name or random value indicates a credential.
    Certain,
    /// UUIDs and random text match as well. They may be names or hashes, so use this level only for
    /// error messages.
    Possible,
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-+/.~".contains(c)
}

/// Returns the maximal runs of the characters that `belongs` accepts, each with its offset.
fn runs(text: &str, belongs: impl Fn(char) -> bool) -> impl Iterator<Item = (usize, &str)> {
    let parts = text
        .split(move |c| !belongs(c))
        .filter(|part| !part.is_empty());
    parts.map(move |part| (part.as_ptr().addr() - text.as_ptr().addr(), part))
}

/// Counts the changes from lower to upper case, and between letters and digits. Names have few of
/// them.
fn class_changes(text: &str) -> usize {
    let is_change = |pair: &&[u8]| match **pair {
        [a, b] if a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric() => {
            a.is_ascii_digit() != b.is_ascii_digit()
                || (a.is_ascii_lowercase() && b.is_ascii_uppercase())
        }
        _ => false,
    };
    text.as_bytes().windows(2).filter(is_change).count()
}

/// Returns whether the word is a provider's prefix followed by a long body without dots.
fn is_key(word: &str) -> bool {
    let is_token = |body: &str| {
        body.bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    let is_distinct = |prefix: &&str| {
        let Some((start, body)) = word.split_at_checked(prefix.len()) else {
            return false;
        };
        // Lower-case words with hyphens between them are a name, as in
        // `sk-admin-portal-production-server`.
        let is_opaque = || {
            body.contains(char::is_uppercase) || body.split(['-', '_']).any(|run| run.len() >= 16)
        };
        start.eq_ignore_ascii_case(prefix)
            && body.len() >= MIN_RANDOM
            && is_token(body)
            && is_opaque()
    };
    let is_short = |prefix: &&str| {
        let Some(body) = word.strip_prefix(prefix) else {
            return false;
        };
        match *prefix {
            "AKIA" | "ASIA" => {
                body.len() == 16
                    && body
                        .bytes()
                        .all(|b| b.is_ascii_uppercase() || b.is_ascii_digit())
            }
            "AIza" => body.len() >= 32 && is_token(body),
            _ => body.len() >= 32 && body.bytes().all(|b| b.is_ascii_alphanumeric()),
        }
    };
    word.len() >= MIN_RANDOM
        && (DISTINCT_PREFIXES.iter().any(is_distinct) || SHORT_PREFIXES.iter().any(is_short))
}

/// Returns whether the text contains a key in a provider's format. Only this is strong enough
/// evidence to reject otherwise valid input.
pub fn has_key(text: &str) -> bool {
    runs(text, |c| c.is_ascii_alphanumeric() || "_-.".contains(c)).any(|(_, word)| {
        word.trim_end_matches('.')
            .rsplit('.')
            .next()
            .is_some_and(is_key)
    })
}

fn has_known_prefix(word: &str) -> bool {
    runs(word, |c| c.is_ascii_alphanumeric()).any(|(start, _)| {
        let rest = &word.as_bytes()[start..];
        let is_distinct = |prefix: &&str| {
            rest.len() >= prefix.len() + 12
                && rest[..prefix.len()].eq_ignore_ascii_case(prefix.as_bytes())
        };
        let is_short = |prefix: &&str| {
            let body = rest
                .strip_prefix(prefix.as_bytes())
                .and_then(|body| body.get(..16));
            body.is_some_and(|body| body.iter().all(u8::is_ascii_alphanumeric))
        };
        DISTINCT_PREFIXES.iter().any(is_distinct) || SHORT_PREFIXES.iter().any(is_short)
    })
}

fn is_random_in_mixed_case(word: &str) -> bool {
    // Base64 contains slashes, so only an absolute path is judged by its components.
    let separators: &[char] = if word.starts_with('/') {
        &['.', '/']
    } else {
        &['.']
    };
    word.split(separators).any(|part| {
        let count = |class: fn(&u8) -> bool| part.bytes().filter(class).count();
        let rarer_case = count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase));
        let has_both_cases = rarer_case * 8 >= part.len();
        part.len() >= MIN_RANDOM && has_both_cases && class_changes(part) * 5 >= part.len()
    })
}

fn is_uuid(word: &str) -> bool {
    word.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && word.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

fn is_possibly_random(word: &str) -> bool {
    // Host names and paths often contain a hash.
    let is_host_or_file = word
        .rsplit_once('.')
        .is_some_and(|(_, last)| last.len() < 16 && class_changes(last) <= 1);
    if is_host_or_file || word.starts_with(['/', '.', '~']) {
        return false;
    }
    let is_random =
        |run: &str| run.len() >= 32 || (run.len() >= MIN_RANDOM && class_changes(run) >= 3);
    let is_base64 = word.len() >= MIN_RANDOM
        && class_changes(word) * 3 >= word.len()
        && word.contains(char::is_uppercase);
    word.split('.').any(is_uuid)
        || is_base64
        || (!word.contains('/')
            && runs(word, |c| c.is_ascii_alphanumeric()).any(|(_, run)| is_random(run)))
}

/// Finds `USER:PASSWORD` before the `@` of a URL. The scheme may be missing.
fn userinfo(field: &str) -> Option<Range<usize>> {
    let start = field.find("://").map_or(0, |at| at + 3);
    let authority = field[start..].split('/').next()?;
    let (userinfo, host) = authority.rsplit_once('@')?;
    (userinfo.contains(':') && (start > 0 || host.contains('.')))
        .then_some(start..start + userinfo.len())
}

/// Finds the value in `NAME=VALUE`, if the name indicates a credential or the value is random.
fn variable_value(field: &str) -> Option<Range<usize>> {
    let (name, value) = field.split_once('=')?;
    let upper = name.to_ascii_uppercase();
    let is_random = || name == upper && (has_known_prefix(value) || is_random_in_mixed_case(value));
    let is_credential = !name.starts_with('-')
        && (VARIABLE_ENDINGS.iter().any(|end| upper.ends_with(end)) || is_random());
    (is_credential && !value.is_empty()).then_some(name.len() + 1..field.len())
}

/// Returns the byte ranges of the credentials in the text, sorted by their start. They may overlap.
pub fn find(text: &str, confidence: Confidence) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for (offset, field) in runs(text, |c| !c.is_whitespace() && c != '`') {
        let ranges = userinfo(field).into_iter().chain(variable_value(field));
        found.extend(ranges.map(|range| offset + range.start..offset + range.end));
    }
    for (offset, word) in runs(text, is_word_char) {
        let word = word.trim_end_matches('.');
        if word.len() < MIN_KEY {
            continue;
        }
        let is_possible =
            || has_known_prefix(word) || is_random_in_mixed_case(word) || is_possibly_random(word);
        if has_key(word) || (confidence == Confidence::Possible && is_possible()) {
            found.push(offset..offset + word.len());
        }
    }
    found.sort_by_key(|range| range.start);
    found
}

pub fn contains(text: &str, confidence: Confidence) -> bool {
    !find(text, confidence).is_empty()
}

/// Replaces the ranges, which must be sorted by their start, with [`REDACTED`].
pub fn replace(text: &str, ranges: &[Range<usize>]) -> String {
    let mut redacted = String::new();
    let mut end = 0;
    for range in ranges {
        if range.start >= end {
            redacted += &text[end..range.start];
            redacted += REDACTED;
        }
        end = end.max(range.end);
    }
    redacted + &text[end..]
}

pub fn redact(text: &str, confidence: Confidence) -> String {
    replace(text, &find(text, confidence))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::keys::made_up_keys;

    #[test]
    fn a_key_is_removed_and_the_text_around_it_stays() {
        for key in made_up_keys() {
            let redacted = redact(&format!("é `{key}` is wrong"), Confidence::Possible);
            assert!(
                redacted.starts_with("é `")
                    && redacted.ends_with("` is wrong")
                    && redacted.contains(REDACTED),
                "{redacted}"
            );
        }
        assert_eq!(
            redact("https://me:hunter2@example.org/", Confidence::Certain),
            "https://[redacted]@example.org/"
        );
        assert_eq!(
            redact("export DB_PASSWORD=hunter2", Confidence::Certain),
            "export DB_PASSWORD=[redacted]"
        );
    }

    #[test]
    fn ordinary_text_is_not_a_credential() {
        for text in [
            "id=999999999-5f0c9a7e31b2",
            "agentguard-quarantine-20261229-080000",
            "local:vztmpl/debian-12-standard_12.7-1_amd64.tar.zst",
            "name=eth0,bridge=vmbr0,hwaddr=BC:24:11:0A:1B:2C,ip=192.168.1.51/24",
            "UPID:pve1:0003A1B2:01C2D3E4:6772A1B0:vzstart:101:root@pam:",
            "/var/lib/docker/overlay2/3f786850e387550fdab836ed7e6dc881de23001b/diff",
            "/tmp/build-Ab3dE9xQ2z/result",
            "src/main/java/AbstractSingletonProxyFactoryBean.java",
            "3f786850e387550fdab836ed7e6dc881.r2.example.com:443",
            "sk-production-server.example.org",
            "ssh://git@example.org:22/a",
            "claude@base:/srv/node_modules/@types/node",
            "--ssh-key=/root/.ssh/id_ed25519.pub",
            "features: nesting=1,keyctl=1",
            "ANTHROPIC_API_KEY",
            "2001:db8:85a3:8d3:1319:8a2e:370:7348",
            "lxc.cgroup2.devices.allow: c 226:128 rwm",
        ] {
            assert_eq!(redact(text, Confidence::Possible), text);
        }
    }
}
