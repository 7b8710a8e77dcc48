//! Explains TOML syntax errors in terms that an admin can act on.

use toml_edit::TomlError;

use super::section_path::{SECTION_KEYS, TOP_KEYS};
use crate::model::credentials::{self, Confidence, NOT_SHOWN};

/// Returns whether a message may quote from this line. A line that is not recognisably part of a
/// policy may come from an `.env` file, where a short password looks like any other word.
fn is_quotable(line: &str) -> bool {
    let line = line.trim();
    let Some((key, _)) = line.split_once('=') else {
        let is_address = |c: char| c.is_ascii_digit() || ".:/-, ]".contains(c);
        let entry = line.replace("/tcp", "").replace("/udp", "");
        return line.starts_with('[')
            || (entry.chars().all(is_address) && entry.contains(['.', '-']));
    };
    let key = key.rsplit('.').next().unwrap_or_default().trim();
    [SECTION_KEYS, TOP_KEYS, &["id", "hostname", "temporary"]]
        .concat()
        .contains(&key)
        && key != "secrets"
}

/// Returns the word at offset `at`, if it is part of an unquoted value.
fn bare_word(text: &str, at: usize) -> Option<&str> {
    let (before, after) = text.split_at_checked(at)?;
    let is_boundary = |c: char| "=[],#\r\n".contains(c);
    let start = before.rfind(is_boundary)? + 1;
    let end = at + after.find(is_boundary).unwrap_or(after.len());
    let word = text.get(start..end)?.trim();
    let line = before.rsplit('\n').next()?;
    let is_key = !line.contains('=')
        && (after.lines().next()?.contains('=') || line.trim_start().starts_with('['));
    let is_plain = word
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || " .:/-_@*".contains(c));
    let is_value =
        line.contains('=') || word.contains(|c: char| c.is_ascii_digit()) && !word.contains(": ");
    (is_plain
        && is_value
        && !is_key
        && word.parse::<i64>().is_err()
        && (1..=60).contains(&word.len()))
    .then_some(word)
}

pub(super) fn explain(text: &str, error: &TomlError) -> String {
    let at = error.span().map(|span| span.start);
    let number = at
        .and_then(|at| text.get(..at))
        .map(|before| before.matches('\n').count());
    let whole_line = number
        .and_then(|number| text.lines().nth(number))
        .unwrap_or_default();
    let line = whole_line.split('#').next().unwrap_or_default();
    if credentials::contains(line, Confidence::Possible) {
        return format!("a line of the policy file is not valid TOML: {NOT_SHOWN}");
    }
    let may_quote = is_quotable(line) && !credentials::contains(whole_line, Confidence::Possible);
    let culprit = error.span().and_then(|span| text.get(span));
    let culprit =
        culprit.filter(|part| may_quote && (1..=60).contains(&part.len()) && !part.contains('\n'));
    let culprit = culprit
        .map(|part| format!(" at `{part}`"))
        .unwrap_or_default();
    let cause = if whole_line.contains('\0') {
        "it has NUL bytes, as a file may after a crash; delete them".into()
    } else if line.contains(['“', '”', '‘', '’', '„']) {
        "it has typographic quotes; write straight ones, as in \"text\"".into()
    } else if line.contains('\u{a0}') {
        "it has a no-break space, as text copied from a web page may; type the line again".into()
    } else if line.trim_start().starts_with("```") {
        "it has a Markdown fence, as text copied from a chat may; delete each line with ```".into()
    } else if error.message().contains("duplicate key") {
        "duplicate key; each section and each key may appear only once, so merge the two".into()
    } else if let Some(word) = at.and_then(|at| bare_word(text, at)) {
        if may_quote {
            return format!(
                "the policy file is not valid TOML: `{word}` needs quotes, as in \"{word}\""
            );
        }
        "a value needs quotes, as in key = \"text\"".into()
    } else {
        error.message().trim().replace('\n', "; ")
    };
    format!("the policy file is not valid TOML{culprit}: {cause}")
}

#[cfg(test)]
mod tests {
    use crate::policy::Policy;

    #[test]
    fn the_cause_is_named() {
        for (line, expected) in [
            ("inbound = [22, 3000-3010]", "as in \"3000-3010\""),
            ("inbound = [53/udp]", "as in \"53/udp\""),
            ("allow = [192.168.10.20]", "as in \"192.168.10.20\""),
            (
                "allow = [\n  192.168.10.20:80,\n]",
                "as in \"192.168.10.20:80\"",
            ),
            ("egress = allowlist # May", "as in \"allowlist\""),
            ("egress = “none”", "typographic"),
            ("keep\u{a0}= 1", "no-break"),
            ("```toml", "Markdown"),
            ("waive = []\nwaive = []", "only once"),
            ("keep: 5", "`=`"),
        ] {
            let policy = Policy::parse(format!("[defaults]\n{line}\n").as_bytes());
            let message = &policy.global_errors()[0].message;
            assert!(message.contains(expected), "{line}: {message}");
        }
    }
}
