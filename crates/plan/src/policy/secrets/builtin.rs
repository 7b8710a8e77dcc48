//! The requests that the built-in secrets allow. None of them issues a token, deletes anything, or
//! lists what others have stored in the account.

use agentguard_proxy_protocol::{GitAccess, RequestRule};

/// The definition of a built-in secret for a model API.
pub struct ModelApi {
    pub name: &'static str,
    pub host: &'static str,
    pub header: &'static str,
    pub variables: &'static [&'static str],
    get: &'static [&'static str],
    post: &'static [&'static str],
}

#[rustfmt::skip]
pub const MODEL_APIS: [ModelApi; 3] = [
    ModelApi {
        name: "anthropic",
        host: "api.anthropic.com",
        header: "x-api-key: {}",
        variables: &["ANTHROPIC_API_KEY"],
        get: &[
            "/v1/messages", "/v1/messages/batches/msgbatch_*", "/v1/models*", "/v1/files/file_*", "/api/hello",
            "/api/eval/*", "/api/claude_cli/bootstrap", "/api/claude_code/settings",
            "/api/claude_code/policy_limits", "/api/claude_code/organizations/metrics_enabled",
            "/api/claude_code_penguin_mode", "/api/web/domain_info", "/api/directory/server-urls",
        ],
        post: &[
            "/v1/messages", "/v1/messages/count_tokens", "/v1/messages/batches", "/v1/messages/batches/*/cancel",
            "/v1/files", "/v1/complete", "/api/eval/*", "/api/event_logging/*", "/api/claude_code/metrics",
        ],
    },
    ModelApi {
        name: "openai",
        host: "api.openai.com",
        header: "Authorization: Bearer {}",
        variables: &["OPENAI_API_KEY", "CODEX_API_KEY"],
        get: &["/v1/responses", "/v1/responses/resp_*", "/v1/models*", "/v1/files/file*"],
        post: &[
            "/v1/responses", "/v1/responses/*", "/v1/chat/completions", "/v1/completions", "/v1/embeddings",
            "/v1/moderations", "/v1/files", "/v1/images/*", "/v1/audio/speech", "/v1/audio/transcriptions",
            "/v1/audio/translations", "/v1/alpha/search",
        ],
    },
    ModelApi {
        name: "gemini",
        host: "generativelanguage.googleapis.com",
        header: "x-goog-api-key: {}",
        variables: &["GEMINI_API_KEY"],
        get: &["/v1/models*", "/v1beta/models*", "/v1beta/files/*/", "/v1beta/cachedContents/*/"],
        post: &["/v1/models/*", "/v1beta/models/*", "/upload/v1beta/files", "/v1beta/cachedContents"],
    },
];

/// The readable paths below `/repos/OWNER/NAME`: code, issues, pull requests and CI results.
#[rustfmt::skip]
const GITHUB_READS: [&str; 22] = [
    "/branches*", "/tags", "/commits*", "/compare/*", "/contents*", "/readme*", "/git/*", "/languages", "/license",
    "/tarball*", "/zipball*", "/releases*", "/issues*", "/labels*", "/milestones*", "/pulls*", "/check-runs/*",
    "/check-suites/*", "/actions/runs*", "/actions/jobs/*", "/actions/workflows*", "/actions/artifacts*",
];

pub fn rule(method: &str, path: impl Into<String>) -> RequestRule {
    RequestRule {
        methods: vec![method.into()],
        path: path.into(),
    }
}

impl ModelApi {
    /// Returns the default rules that use one of these methods, or all default rules if `methods`
    /// is empty.
    pub fn rules(&self, methods: &[String]) -> Vec<RequestRule> {
        let mut rules = Vec::new();
        for (method, paths) in [("GET", self.get), ("POST", self.post)] {
            if methods.is_empty() || methods.iter().any(|allowed| allowed == method) {
                rules.extend(paths.iter().map(|path| rule(method, *path)));
            }
        }
        // Clients use this request to test their connection.
        if methods.is_empty() && self.get.contains(&"/api/hello") {
            rules.push(rule("HEAD", "/api/hello"));
        }
        rules
    }
}

/// Builds the rules for GitHub's REST API. It can write to any branch, so only reads and new pull
/// requests are allowed.
pub fn github_rules(git: &GitAccess) -> Vec<RequestRule> {
    let mut rules = vec![rule("GET", "/user")];
    for repository in &git.repositories {
        let base = format!(
            "/repos/{}",
            if repository == "*" { "*/*" } else { repository }
        );
        // A final `*` would match every path below the repository.
        rules.push(rule(
            "GET",
            if base.ends_with('*') {
                format!("{base}/")
            } else {
                base.clone()
            },
        ));
        rules.extend(GITHUB_READS.map(|rest| rule("GET", format!("{base}{rest}"))));
        if git.may_push() {
            rules.push(rule("POST", format!("{base}/pulls")));
        }
    }
    rules
}
