//! Decides which secrets apply to a request. This module does no I/O.

use hyper::header::{HOST, HeaderMap};
use hyper::{Method, Uri};

use crate::{git, github, path};
use agentguard_proxy_protocol::{Grant, RequestRule, subscription};

/// Headers that are removed, because the guest could use them to act under its own account or to
/// override the method.
const CREDENTIAL_HEADERS: [&str; 12] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "x-api-key",
    "api-key",
    "x-goog-api-key",
    "x-auth-token",
    "private-token",
    "job-token",
    "x-http-method-override",
    "x-method-override",
    "x-http-method",
];
const CREDENTIAL_PARAMETERS: [&str; 8] = [
    "key",
    "$key",
    "api_key",
    "token",
    "access_token",
    "oauth_token",
    "private_token",
    "job_token",
];

/// Query parameters, besides `_method`, that make a server use a different method or different
/// headers than the proxy checked.
const OVERRIDE_PARAMETERS: [&str; 2] = ["$httpmethod", "$httpheaders"];

/// Returns the request's host, in lowercase and without the port. Returns `None` if the request
/// names no host, or conflicting ones.
pub fn host(uri: &Uri, headers: &HeaderMap) -> Option<String> {
    let in_headers = headers
        .get_all(HOST)
        .iter()
        .map(|value| value.to_str().ok());
    let mut names = uri
        .authority()
        .map(|authority| Some(authority.as_str()))
        .into_iter()
        .chain(in_headers)
        .map(|text| {
            let (name, port) = text?.split_once(':').unwrap_or((text?, "0"));
            port.parse::<u16>().ok()?;
            Some(name.strip_suffix('.').unwrap_or(name).to_lowercase())
        });
    let first = names.next()??;
    names
        .all(|name| name.as_ref() == Some(&first))
        .then_some(first)
}

/// Fails if the guest presents a subscription token. Replacing it would bill the secret's owner
/// without notice, and forwarding it would give the guest a way to another account.
pub fn refuse_subscription(
    host: &str,
    headers: &HeaderMap,
    grants: &[Grant],
) -> Result<(), String> {
    let token = CREDENTIAL_HEADERS
        .into_iter()
        .flat_map(|name| headers.get_all(name))
        .find_map(|value| {
            subscription::sign_in_token(host, &String::from_utf8_lossy(value.as_bytes()))
        });
    match (token, grants.first()) {
        (Some(token), Some(grant)) => Err(subscription::conflict(token, &grant.secret)),
        _ => Ok(()),
    }
}

/// Removes all credentials that the guest has put in the headers.
pub fn remove_credentials(headers: &mut HeaderMap, grants: &[Grant]) {
    for name in CREDENTIAL_HEADERS
        .into_iter()
        .chain(grants.iter().map(|grant| grant.header.as_str()))
    {
        headers.remove(name);
    }
    // OpenAI's realtime API accepts a key in this header.
    if headers
        .get_all("sec-websocket-protocol")
        .iter()
        .any(|value| value.to_str().is_ok_and(|text| text.contains("api-key")))
    {
        headers.remove("sec-websocket-protocol");
    }
}

/// Returns whether a server may read this name of a query parameter as `_method`. PHP turns
/// dots, spaces and brackets into underscores, and other parsers drop brackets.
fn is_override_field(encoded: &str) -> bool {
    let name = path::decode(encoded).to_ascii_lowercase();
    let word = name.trim_start_matches(['_', '.', ' ', '+', '[', ']']);
    word.len() < name.len()
        && word
            .strip_prefix("method")
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['[', ']', '\0']))
}

/// A secret that applies to a request, and any restriction on its use.
pub struct SecretMatch<'a> {
    pub grant: &'a Grant,
    /// For a push, the only branches that it may change.
    pub branches: Option<&'a [String]>,
}

/// The reason why no secret applies to a request.
pub enum Mismatch {
    /// The request must not be forwarded at all.
    Unsafe(&'static str),
    /// The request is outside the rules of every secret.
    Uncovered(String),
}

/// Fails if the server could understand the request differently than the proxy does.
fn check_request(method: &Method, uri: &Uri) -> Result<(), &'static str> {
    // TRACE would echo the secret header back to the guest.
    if ["TRACE", "TRACK", "CONNECT"]
        .iter()
        .any(|name| method.as_str().eq_ignore_ascii_case(name))
    {
        return Err("no secret applies to that method");
    }
    let paths = path::interpretations(uri.path())
        .ok_or("no secret applies to a path with dot segments or ambiguous escapes")?;
    let names = paths
        .iter()
        .filter_map(|path| Some(path.split_once('?')?.1))
        .chain(uri.query())
        .flat_map(|query| query.split(['&', ';']))
        .map(|pair| pair.split('=').next().unwrap_or(pair));
    for name in names {
        let decoded = path::decode(name).to_lowercase();
        if is_override_field(name) || OVERRIDE_PARAMETERS.contains(&decoded.as_str()) {
            return Err("the request's query overrides the method or the headers");
        }
        if CREDENTIAL_PARAMETERS.contains(&decoded.as_str()) {
            return Err(
                "the request's query carries a key or a token; send none, since the proxy adds the header",
            );
        }
    }
    Ok(())
}

/// Matches one secret. The error, if any, is the reason why its git limits exclude the request.
fn match_grant<'a>(
    grant: &'a Grant,
    host: &str,
    method: &Method,
    uri: &Uri,
) -> Result<Option<SecretMatch<'a>>, String> {
    // A git path is checked only against the git rules, so that no other rule can allow a push.
    let verdict = grant
        .git
        .as_ref()
        .and_then(|access| git::judge(access, host, method, uri));
    if let Some(verdict) = verdict {
        return Ok(Some(SecretMatch {
            grant,
            branches: verdict?,
        }));
    }
    let applies = |rule: &RequestRule| {
        (rule.methods.is_empty()
            || rule
                .methods
                .iter()
                .any(|allowed| allowed == method.as_str()))
            && path::matches(host, &rule.path, uri.path())
    };
    Ok(grant.rules.iter().any(applies).then_some(SecretMatch {
        grant,
        branches: None,
    }))
}

/// Returns the secrets that apply to the request. Of several for one header, the first is used.
pub fn match_secrets<'a>(
    grants: &'a [Grant],
    host: &str,
    method: &Method,
    uri: &Uri,
) -> Result<Vec<SecretMatch<'a>>, Mismatch> {
    check_request(method, uri).map_err(Mismatch::Unsafe)?;
    let mut reason = match grants.first() {
        Some(grant) => format!(
            "the secret {} does not apply to that method and path",
            grant.secret
        ),
        None => "that host's secret has been removed or changed".into(),
    };
    let mut matches: Vec<SecretMatch> = Vec::new();
    for grant in grants {
        if matches
            .iter()
            .any(|found| found.grant.header == grant.header)
        {
            continue;
        }
        match match_grant(grant, host, method, uri) {
            Ok(found) => matches.extend(found),
            Err(limit) => reason = format!("the secret {} {limit}", grant.secret),
        }
    }
    if !matches.is_empty() {
        return Ok(matches);
    }
    if let Some(advice) = github::advice(host, uri.path()) {
        reason = format!("{reason}; {advice}");
    }
    Err(Mismatch::Uncovered(reason))
}

#[cfg(test)]
mod tests {
    use super::*;
    use agentguard_proxy_protocol::GitAccess;

    fn applies_at(host: &str, paths: &[&str], repository: &str, request: &str) -> bool {
        let mut rules = vec![RequestRule {
            methods: vec!["GET".into()],
            path: "/user".into(),
        }];
        rules.extend(paths.iter().map(|path| RequestRule {
            methods: Vec::new(),
            path: (*path).into(),
        }));
        let git = Some(GitAccess {
            repositories: vec![repository.into()],
            branches: Some(Vec::new()),
        });
        let grant = Grant {
            secret: "s".into(),
            header: "h".into(),
            value: "v".into(),
            rules,
            git,
        };
        let (method, uri) = request.split_once(' ').unwrap();
        match_secrets(
            &[grant],
            host,
            &method.parse().unwrap(),
            &uri.parse().unwrap(),
        )
        .is_ok()
    }

    fn applies(request: &str) -> bool {
        applies_at(
            "github.com",
            &["/v1/messages*", "/projects/*/issues"],
            "me/app",
            request,
        )
    }

    #[test]
    fn a_repository_pattern_matches_by_segment() {
        for (pattern, repository, expected) in [
            ("*", "me/app.git", true),
            ("*", "app.git", true),
            ("*", "api/v1", false),
            ("*", "api/v1/repos/me/app/contents", false),
            ("me/*", "me/app", true),
            ("me/*", "me/app/raw/branch/main", false),
            ("me/*", "me%2Fapp", false),
            ("me/*", "me/app%252Fraw", false),
            ("me/*", "me/app%23", false),
            ("*/*/*", "group/sub/app", true),
            ("*/*/*", "api/v4/projects", false),
            ("Me/App", "Me/App.git", true),
            ("me/app", "Me/App.git", false),
        ] {
            let request = format!("POST /{repository}/git-upload-pack");
            assert_eq!(
                applies_at("git.example.org", &[], pattern, &request),
                expected,
                "{pattern} {request}"
            );
        }
    }

    #[test]
    fn githubs_api_ignores_case_only_in_the_repository() {
        let serves =
            |host, request| applies_at(host, &["/repos/me/App/contents/docs/*"], "me/app", request);
        assert!(serves(
            "api.github.com",
            "GET /repos/Me/app/contents/docs/a"
        ));
        assert!(!serves(
            "api.github.com",
            "GET /repos/me/app/contents/DOCS/a"
        ));
        assert!(!serves(
            "git.example.org",
            "GET /repos/Me/app/contents/docs/a"
        ));
    }

    #[test]
    fn a_secret_applies_only_to_its_paths() {
        for request in [
            "POST /v1/messages?beta=true",
            "GET /user",
            "GET /projects/7/issues",
            "GET /Me/App.git/info/refs?service=git-upload-pack",
            "POST /me/app/git-upload-pack",
        ] {
            assert!(applies(request), "{request}");
        }
        for request in [
            "POST /user",
            "GET /USER",
            "GET /projects/7/hooks/issues",
            "GET /projects/7%2Fhooks/issues",
            "POST /v1/messages?_method=DELETE",
            "POST /me/app/GIT-UPLOAD-PACK",
            "POST /v1/oauth/token",
            "POST /v1/messages/../oauth/token",
            "POST /v1/messages/%2e%2E/oauth/token",
            "POST /v1/messages%2f..%2foauth",
            "POST /v1/messages/%252e%252e/oauth",
            "POST /v1/messages/..;/oauth",
            "POST /v1/messages?a=b&%6Bey=own",
            "POST /v1/messages?.method=DELETE",
            "POST /v1/messages%3Fkey=own",
            "TRACE /v1/messages",
            "GET /me/app2/info/refs?service=git-upload-pack",
            "GET /me/app/info/refs?service=git-upload-pack&service=git-receive-pack",
            "POST /me/app.git/git-receive-pack",
        ] {
            assert!(!applies(request), "{request}");
        }
    }

    #[test]
    fn a_request_names_one_host() {
        let host_of = |uri: &str, hosts: &[&'static str]| {
            let mut headers = HeaderMap::new();
            for host in hosts {
                headers.append(HOST, host.parse().unwrap());
            }
            host(&uri.parse().unwrap(), &headers)
        };
        assert_eq!(
            host_of("https://a.example/", &["A.Example.:443"]).unwrap(),
            "a.example"
        );
        assert_eq!(host_of("https://b.example/", &["a.example"]), None);
        assert_eq!(host_of("/", &["a.example", "b.example"]), None);
        assert_eq!(host_of("/", &["a.example:1@b.example"]), None);
        assert_eq!(host_of("/", &[]), None);
    }
}
