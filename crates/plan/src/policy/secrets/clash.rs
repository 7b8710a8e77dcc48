//! Finds secrets that would set the same header in the same request.

use std::fmt;

use agentguard_proxy_protocol::RequestRule;

use super::builtin::rule;
use crate::model::secret::{SecretHost, SecretName, SecretRoute, Secrets};

/// Two secrets that cannot both be sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretClash {
    pub first: SecretName,
    pub second: SecretName,
    host: SecretHost,
    header: String,
}

impl fmt::Display for SecretClash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "the secrets {} and {} both set the {} header in the same requests to {}",
            self.first, self.second, self.header, self.host
        )
    }
}

/// Returns whether some text matches both segments. Only the text before the first `*` and after
/// the last is compared.
fn segments_overlap(a: &str, b: &str) -> bool {
    fn ends(segment: &str) -> Option<(&str, &str)> {
        Some((segment.split_once('*')?.0, segment.rsplit_once('*')?.1))
    }
    match (ends(a), ends(b)) {
        (None, None) => a == b,
        (Some((start, end)), None) => b.starts_with(start) && b.ends_with(end),
        (None, Some(_)) => segments_overlap(b, a),
        (Some((a_start, a_end)), Some((b_start, b_end))) => {
            (a_start.starts_with(b_start) || b_start.starts_with(a_start))
                && (a_end.ends_with(b_end) || b_end.ends_with(a_end))
        }
    }
}

fn paths_overlap(a: &str, b: &str) -> bool {
    fn segments(path: &str) -> Vec<&str> {
        let end = path.len() - usize::from(path.ends_with("*/"));
        path[..end].split('/').collect()
    }
    let (a_segments, b_segments) = (segments(a), segments(b));
    let shorter = if a_segments.len() < b_segments.len() {
        a
    } else {
        b
    };
    (a_segments.len() == b_segments.len() || shorter.ends_with('*'))
        && a_segments
            .iter()
            .zip(&b_segments)
            .all(|(a, b)| segments_overlap(a, b))
}

fn rules_overlap(a: &RequestRule, b: &RequestRule) -> bool {
    let share_method = a.methods.is_empty()
        || b.methods.is_empty()
        || a.methods.iter().any(|method| b.methods.contains(method));
    share_method && paths_overlap(&a.path, &b.path)
}

/// Returns the route's rules, including the request with which git starts a fetch.
fn all_rules(route: &SecretRoute) -> Vec<RequestRule> {
    let mut rules = route.rules.clone();
    for repository in route.git.iter().flat_map(|git| &git.repositories) {
        rules.push(rule("GET", format!("/{repository}.git/info/refs")));
        if repository == "*" {
            rules.push(rule("GET", "/*/*.git/info/refs"));
        }
    }
    rules
}

fn routes_clash(a: &SecretRoute, b: &SecretRoute) -> bool {
    if (&a.host.name, a.host.port, &a.header) != (&b.host.name, b.host.port, &b.header) {
        return false;
    }
    let others = all_rules(b);
    all_rules(a)
        .iter()
        .any(|rule| others.iter().any(|other| rules_overlap(rule, other)))
}

/// Returns the first clash among the named secrets. Names that are not set are ignored.
pub fn find(secrets: &Secrets, names: &[SecretName]) -> Option<SecretClash> {
    let routes: Vec<_> = names
        .iter()
        .filter_map(|name| Some((name, secrets.get(name)?)))
        .flat_map(|(name, secret)| secret.routes.iter().map(move |route| (name, route)))
        .collect();
    routes.iter().enumerate().find_map(|(at, &(first, route))| {
        let (second, _) = routes[at..]
            .iter()
            .find(|(name, other)| *name != first && routes_clash(route, other))?;
        Some(SecretClash {
            first: first.clone(),
            second: (*second).clone(),
            host: route.host.clone(),
            header: route.header.clone(),
        })
    })
}

/// Fails if one container cannot have all the named secrets.
pub fn check(secrets: &Secrets, names: &[SecretName]) -> Result<(), String> {
    find(secrets, names).map_or(Ok(()), |clash| {
        Err(format!(
            "{clash}; grant only one of them, or separate them with --path or --repo"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::super::SecretOptions;
    use super::*;

    /// Parses `HOST HEADER [PATH | METHOD | REPOSITORY]...`.
    fn options(text: &str) -> SecretOptions {
        let words: Vec<_> = text.split(' ').map(String::from).collect();
        let mut options = SecretOptions {
            hosts: vec![words[0].clone()],
            header: Some(format!("{}: {{}}", words[1])),
            ..SecretOptions::default()
        };
        for word in &words[2..] {
            match word.find('/') {
                Some(0) => options.paths.push(word.clone()),
                Some(_) => options.repositories.push(word.clone()),
                None => options.methods.push(word.clone()),
            }
        }
        options
    }

    #[test]
    fn secrets_clash_only_if_one_request_needs_both_in_one_header() {
        let names: [SecretName; 2] = ["a", "b"].map(|name| name.parse().unwrap());
        for (a, b, expected) in [
            ("a.example Key", "a.example key", true),
            ("a.example Key", "a.example Other", false),
            ("a.example Key", "a.example:8443 Key", false),
            ("a.example Key", "b.example Key", false),
            ("a.example Key /v1/*", "a.example Key /v2/*", false),
            ("a.example Key /v1*", "a.example Key /v1/a/b", true),
            ("a.example Key /v1/*/", "a.example Key /v1/a/b", false),
            ("a.example Key /*/a", "a.example Key /v1/*", true),
            ("a.example Key GET", "a.example Key POST", false),
            ("a.example Key me/app", "a.example Key me/other", false),
            ("a.example Key me/app", "a.example Key me/*", true),
            ("a.example Key me/app", "a.example Key", true),
            ("a.example Key me/app", "a.example Key /api/*", false),
        ] {
            for pair in [[a, b], [b, a]] {
                let define = |(name, text): (&SecretName, &str)| {
                    (name.clone(), options(text).secret(name).unwrap())
                };
                let secrets = names.iter().zip(pair).map(define).collect();
                assert_eq!(find(&secrets, &names).is_some(), expected, "{pair:?}");
            }
        }
    }
}
