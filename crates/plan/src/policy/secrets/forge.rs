//! Checks that a `--path` stays within the limits of `--repo` and `--branches`.
//!
//! A forge's API can read any repository and write any branch, so a path must name one of the
//! secret's repositories, and may write only to the parts of it that hold no code.

use agentguard_proxy_protocol::{GitAccess, RequestRule};

/// The prefixes under which GitHub, Gitea and Forgejo, and GitHub Enterprise serve a repository.
const REPOSITORY_APIS: [&str; 3] = ["/repos/", "/api/v1/repos/", "/api/v3/repos/"];
const GITLAB_API: &str = "/api/v4/projects/";
/// Paths that can be read without revealing anything about a repository.
const ACCOUNT_PATHS: [&str; 6] = [
    "/user",
    "/rate_limit",
    "/meta",
    "/api/v1/user",
    "/api/v1/version",
    "/api/v4/user",
];
const WRITABLE_PARTS: [&str; 6] = [
    "issues",
    "labels",
    "milestones",
    "comments",
    "statuses",
    "check-runs",
];

/// Returns whether the secret's repository patterns cover `repository`, which may itself contain
/// wildcards.
fn is_covered(git: &GitAccess, repository: &str) -> bool {
    let covers = |(pattern, segment): (&str, &str)| match pattern.strip_suffix('*') {
        Some(prefix) => segment.to_lowercase().starts_with(&prefix.to_lowercase()),
        None => pattern.eq_ignore_ascii_case(segment),
    };
    git.repositories.iter().any(|pattern| {
        let is_as_deep = pattern.split('/').count() == repository.split('/').count();
        pattern == "*" || (is_as_deep && pattern.split('/').zip(repository.split('/')).all(covers))
    })
}

/// Splits an API path into the repository and the segments below it.
fn split_repository(path: &str) -> Option<(String, Vec<&str>)> {
    if let Some(rest) = path.strip_prefix(GITLAB_API) {
        let mut segments = rest.split('/');
        return Some((
            segments.next()?.replace("%2F", "/").replace("%2f", "/"),
            segments.collect(),
        ));
    }
    let mut segments = REPOSITORY_APIS
        .iter()
        .find_map(|prefix| path.strip_prefix(prefix))?
        .split('/');
    Some((
        format!("{}/{}", segments.next()?, segments.next()?),
        segments.collect(),
    ))
}

fn cannot_change_branches(methods: &[String], below: &[&str]) -> bool {
    let is_one_of = |segment: &str, names: &[&str]| names.contains(&segment.trim_end_matches('*'));
    match below {
        ["pulls"] => true,
        ["pulls", _, part, ..]
            if is_one_of(part, &["comments", "reviews", "requested_reviewers"]) =>
        {
            true
        }
        // Gitea merges a pull request with POST, and GitHub with PUT.
        ["pulls" | "pulls*", ..] => {
            !methods.is_empty()
                && methods
                    .iter()
                    .all(|method| ["GET", "HEAD", "PATCH"].contains(&method.as_str()))
        }
        [part, ..] => is_one_of(part, &WRITABLE_PARTS),
        [] => false,
    }
}

/// Returns whether the rule stays within the secret's repository and branch limits.
pub fn is_within_limits(git: &GitAccess, rule: &RequestRule) -> bool {
    if git.branches.is_none() {
        return true;
    }
    let only_reads = !rule.methods.is_empty()
        && rule
            .methods
            .iter()
            .all(|method| method == "GET" || method == "HEAD");
    if only_reads && (git.repositories == ["*"] || ACCOUNT_PATHS.contains(&rule.path.as_str())) {
        return true;
    }
    if let Some((repository, below)) = split_repository(&rule.path) {
        // GitLab runs the quick actions in any description or comment, and those can create and
        // merge branches.
        let may_write =
            !rule.path.starts_with(GITLAB_API) && cannot_change_branches(&rule.methods, &below);
        return is_covered(git, &repository) && (only_reads || may_write);
    }
    // Git LFS stores large files, and changes no ref.
    let lfs = rule
        .path
        .strip_prefix('/')
        .and_then(|path| path.split_once(".git/info/lfs/"));
    lfs.is_some_and(|(repository, _)| is_covered(git, repository))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_must_stay_inside_the_repositories_and_away_from_branches() {
        let git = GitAccess {
            repositories: vec!["me/app".into(), "team/*".into()],
            branches: Some(vec!["agent/*".into()]),
        };
        for (methods, path, expected) in [
            ("", "/repos/me/app/issues", true),
            ("", "/repos/Me/App/issues*", true),
            ("POST", "/repos/team/*/issues/*/comments", true),
            ("POST", "/repos/me/app/pulls/*/reviews*", true),
            ("PATCH", "/repos/me/app/pulls/*", true),
            ("GET", "/repos/me/app/*", true),
            ("GET", "/rate_limit", true),
            ("POST", "/api/v1/repos/me/app/pulls", true),
            ("GET", "/api/v4/projects/me%2Fapp/*", true),
            ("", "/me/app.git/info/lfs/*", true),
            ("", "/graphql", false),
            ("GET", "/*", false),
            ("GET", "/repos/*", false),
            ("GET", "/repos/me/app*", false),
            ("GET", "/repos/me/*/issues", false),
            ("GET", "/search/code", false),
            ("", "/repos/me/app", false),
            ("", "/repos/me/app/*", false),
            ("", "/repos/me/app/pulls*", false),
            ("PUT", "/repos/me/app/pulls/*/merge", false),
            ("PUT", "/repos/me/app/contents/*", false),
            ("POST", "/api/v1/repos/me/app/pulls/*", false),
            ("", "/api/v1/*", false),
            ("POST", "/api/v4/projects/me%2Fapp/issues*", false),
        ] {
            let rule = RequestRule {
                methods: methods.split_whitespace().map(Into::into).collect(),
                path: path.into(),
            };
            assert_eq!(is_within_limits(&git, &rule), expected, "{methods} {path}");
        }
    }
}
