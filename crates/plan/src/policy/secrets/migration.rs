//! Narrows the secrets that 0.2.0 stored to what `secret set` allows today.

use agentguard_proxy_protocol::{GitAccess, RequestRule};

use super::builtin::{MODEL_APIS, github_rules, rule};
use super::forge::is_within_limits;
use crate::model::secret::{Secret, SecretRoute};

/// The default paths of 0.2.0, in the order of [`MODEL_APIS`].
#[rustfmt::skip]
const OLD_PATHS: [&[&str]; 3] = [
    &[
        "/v1/messages*", "/v1/models*", "/v1/files*", "/v1/complete", "/api/hello", "/api/eval/*",
        "/api/event_logging/*", "/api/claude_cli/bootstrap", "/api/claude_code/settings",
        "/api/claude_code/policy_limits", "/api/claude_code/metrics", "/api/claude_code/organizations/metrics_enabled",
        "/api/claude_code_penguin_mode", "/api/web/domain_info", "/api/directory/server-urls",
    ],
    &[
        "/v1/responses*", "/v1/chat/completions*", "/v1/completions", "/v1/embeddings", "/v1/models*",
        "/v1/moderations", "/v1/files*", "/v1/images/*", "/v1/audio/*",
    ],
    &["/v1/models*", "/v1beta/models*", "/v1beta/files*", "/upload/v1beta/files*", "/v1beta/cachedContents*"],
];

fn old_github_rules(git: &GitAccess) -> Vec<RequestRule> {
    let mut rules = vec![rule("GET", "/user")];
    for repository in &git.repositories {
        rules.extend(["", "/*"].map(|rest| rule("GET", format!("/repos/{repository}{rest}"))));
        if git.may_push() {
            rules.push(rule("POST", format!("/repos/{repository}/pulls")));
        }
    }
    rules
}

/// Makes each rule that exceeds the git limits read-only, or drops it if it would still exceed
/// them.
fn narrow_to_limits(git: &GitAccess, rules: &[RequestRule]) -> Vec<RequestRule> {
    let narrow = |original: &RequestRule| {
        let allows_get =
            original.methods.is_empty() || original.methods.iter().any(|method| method == "GET");
        let read_only = allows_get.then(|| rule("GET", &original.path));
        [original.clone()]
            .into_iter()
            .chain(read_only)
            .find(|candidate| is_within_limits(git, candidate))
    };
    rules.iter().filter_map(narrow).collect()
}

fn migrate_route(route: &mut SecretRoute) {
    if let Some(git) = &route.git {
        route.rules = narrow_to_limits(git, &route.rules);
    }
    for (api, old_paths) in MODEL_APIS.iter().zip(OLD_PATHS) {
        let paths = route.rules.iter().map(|rule| rule.path.as_str());
        if route.host.name.as_str() == api.host && paths.eq(old_paths.iter().copied()) {
            route.rules = api.rules(&route.rules[0].methods);
        }
    }
}

/// Narrows a stored secret to the current rules. A secret that this release stored is returned
/// unchanged, unless its paths are exactly the old defaults.
pub fn migrated(mut secret: Secret) -> Secret {
    secret.routes.iter_mut().for_each(migrate_route);
    // Only the built-in `github` secret has one route with git limits and one without.
    if let [
        SecretRoute { git: Some(git), .. },
        api @ SecretRoute { git: None, .. },
    ] = &mut secret.routes[..]
        && let Some(added) = api.rules.strip_suffix(old_github_rules(git).as_slice())
    {
        api.rules = [narrow_to_limits(git, added), github_rules(git)].concat();
    }
    secret
}
