//! Keeps a POST body from overriding the method that a secret allows.
//!
//! Rails, Laravel, Symfony, Spring, Phoenix and Express can take the method of a POST request from
//! a `_method` field. Only field names are examined, never their values.

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderMap};
use hyper::{Method, Request};

use crate::body::ProxyBody;
use crate::path::decode;
use crate::refusal::ErrorResponse;
use crate::relay::buffer::MemoryBudget;
use crate::relay::cursor::{Cursor, JsonKind};
use crate::relay::{self, multipart, payload};

const FIELD: &str = "_method";
/// The length of [`FIELD`] in JSON if every character is escaped.
const MAX_ESCAPED_FIELD: usize = 6 * FIELD.len();

/// Returns whether a server may read this name of a form or query field as `_method`. PHP turns
/// dots, spaces and brackets into underscores, and other parsers drop brackets.
pub fn is_override_field(encoded: &str) -> bool {
    let name = decode(encoded).to_ascii_lowercase();
    let word = name.trim_start_matches(['_', '.', ' ', '+', '[', ']']);
    word.len() < name.len()
        && word
            .strip_prefix("method")
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['[', ']', '\0']))
}

fn form_overrides(body: &[u8]) -> bool {
    body.split(|byte| b"&;".contains(byte))
        .filter_map(|pair| Some(&pair[..memchr::memchr(b'=', pair)?]))
        .any(|name| {
            let name = String::from_utf8_lossy(name);
            is_override_field(name.trim_start_matches('\u{feff}'))
        })
}

/// Returns `None` if the body is not valid JSON.
fn json_overrides(body: &[u8]) -> Option<bool> {
    let mut cursor = Cursor::new(body)?;
    if cursor.kind() != JsonKind::Object {
        return Some(false);
    }
    cursor.enter();
    while cursor.has_next() {
        if cursor.string().decode(MAX_ESCAPED_FIELD).as_deref() == Some(FIELD) {
            return Some(true);
        }
        cursor.skip();
    }
    Some(false)
}

/// The formats in which a server may parse a body. Servers differ in how much of the Content-Type
/// header they look at, so several formats can apply.
struct Formats {
    is_form: bool,
    is_multipart: bool,
    is_json: bool,
}

impl Formats {
    fn of(content_type: &str) -> Self {
        let lower_case = content_type.to_ascii_lowercase();
        let media_type = lower_case.split([';', ',']).next().unwrap_or_default();
        Self {
            is_form: media_type.trim().is_empty() || lower_case.contains("urlencoded"),
            is_multipart: lower_case.contains("multipart/"),
            is_json: lower_case.contains("/json") || lower_case.contains("+json"),
        }
    }

    fn has_fields(&self) -> bool {
        self.is_form || self.is_multipart || self.is_json
    }
}

fn check_body(headers: &HeaderMap, body: &[u8]) -> Result<(), ErrorResponse> {
    if body.is_empty() {
        return Ok(());
    }
    let content_type = payload::single(headers, CONTENT_TYPE)?;
    let formats = Formats::of(content_type);
    let body = payload::decoded(headers, body)?;
    let mut overrides = formats.is_form && form_overrides(&body);
    if formats.is_json {
        overrides |= json_overrides(&body).ok_or(ErrorResponse::forbidden(
            "the body is not valid JSON in UTF-8",
        ))?;
    }
    if formats.is_multipart {
        let (_, parameters) = content_type.split_once(';').unwrap_or_default();
        let names = multipart::field_names(parameters, &body).ok_or(ErrorResponse::forbidden(
            "the multipart body is not a plain form",
        ))?;
        overrides |= names.into_iter().any(is_override_field);
    }
    if overrides {
        return Err(ErrorResponse::forbidden("the body has a `_method` field"));
    }
    Ok(())
}

/// Returns the request with the same body, unless that body could override the method.
pub async fn check(
    mut request: Request<Incoming>,
    memory: &MemoryBudget,
) -> Result<Request<ProxyBody>, ErrorResponse> {
    let is_opaque = payload::single(request.headers(), CONTENT_TYPE)
        .is_ok_and(|content_type| !Formats::of(content_type).has_fields());
    if request.method() != Method::POST || is_opaque {
        return Ok(request.map(ProxyBody::streamed));
    }
    let checked = relay::receive(request.body_mut(), memory)
        .await
        .and_then(|body| check_body(request.headers(), &body).map(|()| body));
    match checked {
        Ok(body) => Ok(request.map(|_| ProxyBody::new(body, None))),
        Err(refusal) => {
            relay::drain(request.body_mut()).await;
            let reason = format!(
                "the secret allows only certain methods, so a POST body is checked: {}",
                refusal.reason
            );
            Err(ErrorResponse::new(refusal.status, reason))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: &str = "application/x-www-form-urlencoded";
    const JSON: &str = "application/json";
    const MULTIPART: &str = "multipart/form-data; boundary=b";

    fn passes(content_type: &str, body: &str) -> bool {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
        check_body(&headers, body.as_bytes()).is_ok()
    }

    fn part(name: &str, value: &str) -> String {
        format!("--b\r\nContent-Disposition: form-data; {name}\r\n\r\n{value}\r\n--b--\r\n")
    }

    #[test]
    fn a_method_field_is_refused_in_any_spelling() {
        for (content_type, body) in [
            (FORM, "a=b&_method=DELETE"),
            (FORM, "%5Fm%65thod=DELETE"),
            (FORM, "+.method=DELETE"),
            (FORM, "a=b;[_method]=DELETE"),
            (FORM, "_method%00a=DELETE"),
            ("", "_method=DELETE"),
            (JSON, r#"{"a":[{}],"\u005fmethod":"DELETE"}"#),
            (JSON, "\u{feff}{\"_method\":\"DELETE\"}"),
            ("text/plain; a=/json", r#"{"_method":"DELETE"}"#),
            (MULTIPART, &part("name=\"_method\"", "DELETE")),
            (MULTIPART, &part("name*=UTF-8''%5Fmethod", "DELETE")),
        ] {
            assert!(!passes(content_type, body), "{content_type} {body}");
        }
    }

    #[test]
    fn values_and_similar_names_pass() {
        for (content_type, body) in [
            (
                FORM,
                "method=a&payment_method=b&_methods=c&text=_method%3DPUT",
            ),
            (
                JSON,
                r#"{"method":"a","body":"&_method=PUT","b":{"_method":1}}"#,
            ),
            (JSON, ""),
            (MULTIPART, &part("name=\"text\"", "_method=PUT")),
        ] {
            assert!(passes(content_type, body), "{content_type} {body}");
        }
    }
}
