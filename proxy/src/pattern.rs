//! The patterns of paths, repositories and branches.

/// `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(mut rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else { return false };
        rest = after;
    }
    rest.ends_with(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        assert!(matches("agent/*", "agent/a/b") && matches("/a/*/c", "/a/b/c") && matches("*", ""));
        assert!(!matches("agent/*", "agent") && !matches("ab*ba", "aba") && !matches("main", "main2"));
    }
}
