//! The ways in which servers interpret a request's path. This module does no I/O.
//!
//! A server, or a reverse proxy in front of it, may decode a path more than once, parse the decoded
//! text as a URL again, or normalize its slashes. A secret applies to a path only if it applies to
//! every such interpretation.

use percent_encoding::percent_decode_str;

use crate::pattern;

const MAX_INTERPRETATIONS: usize = 32;
const TRANSFORMATIONS: [fn(&str) -> String; 4] =
    [decode, strip_query, convert_backslashes, merge_slashes];

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

fn strip_query(path: &str) -> String {
    path.split(['?', '#']).next().unwrap_or(path).into()
}

fn convert_backslashes(path: &str) -> String {
    path.replace('\\', "/")
}

fn merge_slashes(path: &str) -> String {
    let mut characters: Vec<_> = path.chars().collect();
    characters.dedup_by(|a, b| *a == '/' && *b == '/');
    characters.into_iter().collect()
}

/// Applies every sequence of transformations to all the texts at once. Returns `None` if there are
/// too many distinct results.
fn transform<const N: usize>(texts: [&str; N]) -> Option<Vec<[String; N]>> {
    let mut results = vec![texts.map(String::from)];
    let mut next = 0;
    while let Some(current) = results.get(next).cloned() {
        for transformation in TRANSFORMATIONS {
            let result = current.each_ref().map(|text| transformation(text));
            if !results.contains(&result) {
                results.push(result);
            }
        }
        if results.len() > MAX_INTERPRETATIONS {
            return None;
        }
        next += 1;
    }
    Some(results)
}

/// Returns every interpretation of the path, or `None` if one of them could leave its directory or
/// cannot be predicted.
pub fn interpretations(path: &str) -> Option<Vec<String>> {
    let is_safe = |text: &String| {
        let has_dot_segment = text
            .split(['/', ';'])
            .any(|part| part == "." || part == "..");
        // IIS decodes `%u002e` as a dot, and a leading `//` may be read as a host.
        text.starts_with('/')
            && !text.starts_with("//")
            && !has_dot_segment
            && !text.contains(char::is_control)
            && !text.to_ascii_lowercase().contains("%u00")
    };
    let all: Vec<_> = transform([path])?.into_iter().flatten().collect();
    all.iter().all(is_safe).then_some(all)
}

/// Lowercases the owner and the repository in a GitHub API path, where GitHub ignores case.
fn fold_case(host: &str, path: &str) -> String {
    let mut segments: Vec<_> = path.split('/').map(String::from).collect();
    if host == "api.github.com" && path.starts_with("/repos/") {
        segments
            .iter_mut()
            .skip(2)
            .take(2)
            .for_each(|segment| segment.make_ascii_lowercase());
    }
    segments.join("/")
}

/// Returns whether the path matches the pattern in every interpretation.
pub fn matches(host: &str, pattern: &str, path: &str) -> bool {
    let is_match = |pattern: &str, path: &str| {
        pattern::matches(&fold_case(host, pattern), &fold_case(host, path))
    };
    is_match(pattern, path)
        && transform([pattern, path])
            .is_some_and(|all| all.iter().all(|[pattern, path]| is_match(pattern, path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applies(pattern: &str, path: &str) -> bool {
        interpretations(path).is_some() && matches("files.example.org", pattern, path)
    }

    #[test]
    fn ordinary_escapes_match() {
        for (pattern, path) in [
            ("/*", "/docs/50%25%20done.txt"),
            ("/docs/*", "/docs/C%23/why%3F.md"),
            ("/docs/*", "/docs/half%2520done"),
            ("/docs/*", "/docs/DOMAIN%5Cuser"),
            ("/docs/*", "/docs/https%3A%2F%2Fexample.org%2F%3Fa%3Db"),
            ("/labels/*/", "/labels/C%23"),
            ("/projects/*/issues", "/projects/100%25/issues"),
            ("/projects/me%2Fapp/*", "/projects/me%2Fapp/files/a%23b"),
        ] {
            assert!(applies(pattern, path), "{pattern} {path}");
        }
    }

    #[test]
    fn no_interpretation_may_leave_the_pattern() {
        let deep = format!("/docs/%{}41", "25".repeat(40));
        for (pattern, path) in [
            ("/projects/*/issues", "/projects/7%23/issues"),
            ("/projects/*/issues", "/projects/7%253F/issues"),
            ("/projects/*/issues", "/projects/7%252Fhooks/issues"),
            ("/projects/*/issues", "/projects/7%5Chooks/issues"),
            ("/projects/*/issues", "/projects//issues"),
            ("/docs/*", "/docs/%25252e%25252e/admin"),
            ("/docs/*", "/docs/..%5Cadmin"),
            ("/docs/*", "/docs/..%23"),
            ("/docs/*", "/docs/%u002e%u002e/admin"),
            ("/docs/*", "/docs/a%250d%250ab"),
            ("/docs/*", &deep),
            ("/*", "//other.example.org/"),
        ] {
            assert!(!applies(pattern, path), "{pattern} {path}");
        }
    }
}
