//! Wildcard patterns for paths, repositories and branches. All of them are case-sensitive.

/// Matches one segment, in which `*` stands for any text.
fn matches_segment(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(mut rest) = parts.next().and_then(|first| text.strip_prefix(first)) else {
        return false;
    };
    let Some(last) = parts.next_back() else {
        return rest.is_empty();
    };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            return false;
        };
        rest = after;
    }
    rest.ends_with(last)
}

/// Returns whether the text starts with segments that match all of the pattern's.
fn matches_leading_segments(pattern: &str, text: &str) -> bool {
    let mut segments = text.split('/');
    pattern.split('/').all(|pattern_segment| {
        segments
            .next()
            .is_some_and(|segment| matches_segment(pattern_segment, segment))
    })
}

/// Matches segment by segment, so that `*` never stands for a `/`.
pub fn matches_exactly(pattern: &str, text: &str) -> bool {
    pattern.split('/').count() == text.split('/').count() && matches_leading_segments(pattern, text)
}

/// Like [`matches_exactly`], but a `*` at the very end also covers any further segments.
/// A pattern ends in `*/` to prevent that; the text may then omit the final `/`.
pub fn matches(pattern: &str, text: &str) -> bool {
    if pattern.ends_with('*') {
        matches_leading_segments(pattern, text)
    } else if pattern.ends_with("*/") {
        matches_exactly(
            &pattern[..pattern.len() - 1],
            text.strip_suffix('/').unwrap_or(text),
        )
    } else {
        matches_exactly(pattern, text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_final_star_crosses_slashes() {
        for (pattern, text, expected) in [
            ("agent/*", "agent/a/b", true),
            ("agent/*", "agent", false),
            ("agent/*", "Agent/a", false),
            ("*", "a/b", true),
            ("/v2/query*", "/v2/query", true),
            ("/v2/query*", "/v2/query/a/b", true),
            ("/api/v1/*", "/api/v1/a/b", true),
            ("/api/v1/*", "/api/v10", false),
            ("/a/*/c", "/a/b/c", true),
            ("/a/*/c", "/a/b/b/c", false),
            ("/a/*/c*", "/a/b/b/c", false),
            ("/a/*/", "/a/b", true),
            ("/a/*/", "/a/b/", true),
            ("/a/*/", "/a/b/c", false),
            ("/a/*/", "/a/", false),
            ("ab*ba", "aba", false),
            ("main", "main2", false),
        ] {
            assert_eq!(matches(pattern, text), expected, "{pattern} {text}");
        }
        assert!(matches_exactly("me/*", "me/app") && !matches_exactly("me/*", "me/app/contents"));
    }
}
