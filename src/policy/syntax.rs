//! Says in an admin's terms why a file is not TOML.

use toml_edit::TomlError;

/// The word around `at`, if it stands in a value without quotes.
fn bare_word(text: &str, at: usize) -> Option<&str> {
    let (before, after) = text.split_at_checked(at)?;
    let is_boundary = |c: char| "=[],#\r\n".contains(c);
    let start = before.rfind(is_boundary)? + 1;
    let end = at + after.find(is_boundary).unwrap_or(after.len());
    let word = text.get(start..end)?.trim();
    let line = before.rsplit('\n').next()?;
    let is_key =
        !line.contains('=') && (after.lines().next()?.contains('=') || line.trim_start().starts_with('['));
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || " .:/-_@*".contains(c));
    let is_value = line.contains('=') || word.contains(|c: char| c.is_ascii_digit()) && !word.contains(": ");
    (is_plain && is_value && !is_key && word.parse::<i64>().is_err() && (1..=60).contains(&word.len()))
        .then_some(word)
}

pub(super) fn explain(text: &str, error: &TomlError) -> String {
    let at = error.span().map(|span| span.start);
    let culprit = error.span().and_then(|span| text.get(span)).filter(|part| (1..=60).contains(&part.len()));
    let culprit = culprit.map(|part| format!(" at `{part}`")).unwrap_or_default();
    let number = at.and_then(|at| text.get(..at)).map(|before| before.matches('\n').count());
    let line = number.and_then(|number| text.lines().nth(number)).unwrap_or_default();
    let line = line.split('#').next().unwrap_or_default();
    let cause = if line.contains(['“', '”', '‘', '’', '„']) {
        "it has typographic quotes; write straight ones, as in \"text\"".into()
    } else if line.contains('\u{a0}') {
        "it has a no-break space, as text copied from a web page may; type the line again".into()
    } else if line.trim_start().starts_with("```") {
        "it has a Markdown fence, as text copied from a chat may; delete each line with ```".into()
    } else if error.message().contains("duplicate key") {
        "duplicate key; each section and each key may stand only once, so join the two".into()
    } else if let Some(word) = at.and_then(|at| bare_word(text, at)) {
        return format!("the policy file is not valid TOML: `{word}` needs quotes, as in \"{word}\"");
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
        for (line, says) in [
            ("inbound = [22, 3000-3010]", "as in \"3000-3010\""),
            ("inbound = [53/udp]", "as in \"53/udp\""),
            ("allow = [192.168.10.20]", "as in \"192.168.10.20\""),
            ("allow = [\n  192.168.10.20:80,\n]", "as in \"192.168.10.20:80\""),
            ("egress = allowlist # May", "as in \"allowlist\""),
            ("egress = “none”", "typographic"),
            ("keep\u{a0}= 1", "no-break"),
            ("```toml", "Markdown"),
            ("waive = []\nwaive = []", "only once"),
            ("keep: 5", "`=`"),
        ] {
            let policy = Policy::parse(format!("[defaults]\n{line}\n").as_bytes());
            let message = &policy.global_errors()[0].message;
            assert!(message.contains(says), "{line}: {message}");
        }
    }
}
