//! Decides which secret applies to a request. This module does no I/O.

use hyper::header::{HOST, HeaderMap};
use hyper::{Method, Uri};
use percent_encoding::percent_decode_str;

use crate::git;
use crate::pattern::matches;
use agentguard_proxy_protocol::{Grant, RequestRule};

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

/// Query parameters that make a server use a different method or different headers than the proxy
/// checked.
const OVERRIDE_PARAMETERS: [&str; 3] = ["_method", "$httpmethod", "$httpheaders"];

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

/// Returns whether every server would interpret the path the same way as the proxy.
fn is_unambiguous(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let has_dot_segment = decoded
        .split(['/', ';'])
        .any(|part| part == "." || part == "..");
    let is_ambiguous = decoded.contains(['\\', '%', '#', '?'])
        || decoded.contains("//")
        || decoded.contains(char::is_control);
    path.starts_with('/') && !has_dot_segment && !is_ambiguous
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

/// Returns whether the path matches the pattern. Some servers decode `%2F` before they route a
/// request and some do not, so both interpretations must match.
fn path_matches(host: &str, pattern: &str, path: &str) -> bool {
    let decode = |text| fold_case(host, &percent_decode_str(text).decode_utf8_lossy());
    matches(&fold_case(host, pattern), &fold_case(host, path))
        && matches(&decode(pattern), &decode(path))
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

/// The secret that applies to a request, and any restriction on its use.
pub struct SecretMatch<'a> {
    pub grant: &'a Grant,
    /// For a push, the only branches that it may change.
    pub branches: Option<&'a [String]>,
}

/// Returns the first secret that applies to the request, or the reason why none does.
pub fn match_secret<'a>(
    grants: &'a [Grant],
    host: &str,
    method: &Method,
    uri: &Uri,
) -> Result<SecretMatch<'a>, String> {
    let path = uri.path();
    let has_parameter = |names: &[&str]| {
        uri.query()
            .unwrap_or_default()
            .split(['&', ';'])
            .any(|pair| {
                let name =
                    percent_decode_str(pair.split('=').next().unwrap_or(pair)).decode_utf8_lossy();
                names.contains(&name.to_lowercase().as_str())
            })
    };
    if has_parameter(&OVERRIDE_PARAMETERS) {
        return Err("the request's query overrides the method or the headers".into());
    }
    if has_parameter(&CREDENTIAL_PARAMETERS) {
        return Err(
            "the request's query carries a key or a token; send none, since the proxy adds the header".into(),
        );
    }
    // TRACE would echo the secret header back to the guest.
    if ["TRACE", "TRACK", "CONNECT"]
        .iter()
        .any(|name| method.as_str().eq_ignore_ascii_case(name))
        || !is_unambiguous(path)
    {
        return Err(
            "no secret applies to that method, or to a path with dot segments or ambiguous escapes"
                .into(),
        );
    }
    let mut refusal = match grants.first() {
        Some(grant) => format!(
            "the secret {} does not apply to that method and path",
            grant.secret
        ),
        None => "that host's secret has been removed or changed".into(),
    };
    for grant in grants {
        // A git path is checked only against the git rules, so that no other rule can allow a push.
        let verdict = grant
            .git
            .as_ref()
            .and_then(|access| git::judge(access, host, method, uri));
        let applies = |rule: &RequestRule| {
            let is_method = rule.methods.is_empty()
                || rule
                    .methods
                    .iter()
                    .any(|allowed| allowed == method.as_str());
            is_method && path_matches(host, &rule.path, path)
        };
        match verdict {
            Some(Ok(branches)) => return Ok(SecretMatch { grant, branches }),
            Some(Err(reason)) => refusal = format!("the secret {} {reason}", grant.secret),
            None if grant.rules.iter().any(applies) => {
                return Ok(SecretMatch {
                    grant,
                    branches: None,
                });
            }
            None => {}
        }
    }
    Err(refusal)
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
        match_secret(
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
