//! Requests that no secret applies to. They are forwarded without credentials if they only read,
//! and if the policy would allow the host without the secret.

use hyper::body::Body;
use hyper::header::{CONTENT_TYPE, HeaderMap, UPGRADE};
use hyper::{Method, Request, StatusCode};

use crate::github;
use crate::path::decode;
use crate::refusal::ErrorResponse;

/// The headers that are forwarded. Any other header could be a credential of the guest's own.
const HEADERS: [&str; 19] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "host",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "if-unmodified-since",
    "pragma",
    "range",
    "transfer-encoding",
    "user-agent",
    "x-github-api-version",
];

/// Returns whether the request is a `GET` or `HEAD` without a body, or a git fetch.
pub fn only_reads(request: &Request<impl Body>) -> bool {
    let uri = request.uri();
    match *request.method() {
        Method::GET | Method::HEAD => {
            // A push starts with a GET, and git displays the reason only if that one is refused.
            let starts_push = decode(uri.query().unwrap_or_default()).contains("git-receive-pack");
            request.body().size_hint().exact() == Some(0)
                && !request.headers().contains_key(UPGRADE)
                && !starts_push
        }
        Method::POST => {
            let content_types = request.headers().get_all(CONTENT_TYPE);
            uri.path().ends_with("/git-upload-pack")
                && uri.query().is_none()
                && content_types
                    .iter()
                    .eq(["application/x-git-upload-pack-request"])
        }
        _ => false,
    }
}

/// Removes every header that could identify an account.
pub fn strip_headers(headers: &mut HeaderMap) {
    let is_kept = |name: &&hyper::header::HeaderName| HEADERS.contains(&name.as_str());
    let others: Vec<_> = headers
        .keys()
        .filter(|name| !is_kept(name))
        .cloned()
        .collect();
    for name in others {
        headers.remove(name);
    }
}

/// Returns the error that replaces a response which asks for credentials, since git would prompt
/// for a password that cannot help. `reason` says why no secret applied.
pub fn explain(host: &str, status: StatusCode, reason: &str) -> Option<ErrorResponse> {
    let replacement = match status {
        StatusCode::UNAUTHORIZED => StatusCode::FORBIDDEN,
        // GitHub hides a private repository behind this status.
        StatusCode::NOT_FOUND if host == github::API_HOST => status,
        _ => return None,
    };
    let reason = format!("{reason}; without credentials, the server answered {status}");
    Some(ErrorResponse::new(replacement, reason))
}
