//! The differences between the model APIs. The field names follow the providers' SDKs.

use hyper::header::{CONTENT_TYPE, HeaderMap};
use hyper::{StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::path;
use crate::refusal::ErrorResponse;

const GEMINI_FILES: &str = "https://generativelanguage.googleapis.com/v1beta/";
/// Google's APIs also accept request fields, headers and whole bodies as query parameters.
const GEMINI_PARAMETERS: [&str; 7] = [
    "alt",
    "$alt",
    "fields",
    "prettyprint",
    "pagesize",
    "pagetoken",
    "updatemask",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Anthropic,
    OpenAi,
    Gemini,
}

/// Reduces a field name to one spelling, so that `file_uri`, `fileUri` and `FILEURI` are the same.
pub fn normalize(name: &str) -> String {
    name.chars()
        .filter(|c| !matches!(c, '_' | '-'))
        .map(|c| c.to_ascii_lowercase())
        .collect()
}

impl Provider {
    pub fn of_host(host: &str) -> Option<Self> {
        match host {
            "api.anthropic.com" => Some(Self::Anthropic),
            "api.openai.com" => Some(Self::OpenAi),
            "generativelanguage.googleapis.com" => Some(Self::Gemini),
            _ => None,
        }
    }

    /// Returns whether the request is a file upload or Claude Code's telemetry. Those have no field
    /// that makes the API contact a host, so they are streamed without inspection, at any size.
    pub fn is_exempt(self, uri: &Uri, headers: &HeaderMap) -> bool {
        let is_multipart = headers
            .get_all(CONTENT_TYPE)
            .iter()
            .map(|value| value.as_bytes().starts_with(b"multipart/form-data"))
            .eq([true]);
        match (self, uri.path()) {
            (Self::Anthropic | Self::OpenAi, "/v1/files")
            | (Self::OpenAi, "/v1/audio/transcriptions" | "/v1/audio/translations") => is_multipart,
            (Self::Anthropic, path) => [
                "/api/eval/",
                "/api/event_logging/",
                "/api/claude_code/metrics",
            ]
            .iter()
            .any(|prefix| path.starts_with(prefix)),
            (Self::OpenAi | Self::Gemini, _) => false,
        }
    }

    pub fn check_uri(self, uri: &Uri) -> Result<(), &'static str> {
        let paths = path::interpretations(uri.path()).unwrap_or_default();
        // The id of an upload session is a credential in itself, and anyone can start such a
        // session.
        if self == Self::Gemini && paths.iter().any(|path| path.starts_with("/upload/")) {
            return Err(
                "an upload could go to another account, so the allowlist does not permit it; \
                        send the file inline",
            );
        }
        let is_harmless = |pair: &str| {
            let name = pair.split('=').next().unwrap_or(pair);
            let name = normalize(&percent_decode_str(name).decode_utf8_lossy());
            name.is_empty() || GEMINI_PARAMETERS.contains(&name.as_str())
        };
        let mut pairs = uri.query().unwrap_or_default().split(['&', ';']);
        let has_encoded_query = paths.iter().any(|path| path.contains('?'));
        if self == Self::Gemini && (has_encoded_query || !pairs.all(is_harmless)) {
            return Err(
                "under an allowlist, the fields of a request must be in its body, not in its query",
            );
        }
        Ok(())
    }

    /// Returns whether the API treats the field as data and never acts on it: tool arguments,
    /// schemas, metadata, and records of earlier searches. Both names are normalized. `parent` is
    /// the field that holds the enclosing object, either directly or in an array.
    pub fn is_data(self, parent: &str, field: &str) -> bool {
        if field.ends_with("schema") || field.ends_with("metadata") {
            return true;
        }
        match self {
            Self::Anthropic => matches!(
                (parent, field),
                (
                    "content",
                    "input" | "citations" | "url" | "tabs" | "statechanges"
                ) | ("tools" | "definition", "inputexamples")
                    | ("system", "citations")
            ),
            Self::OpenAi => matches!(
                (parent, field),
                (_, "annotations" | "arguments" | "parameters")
                    | ("input" | "items", "action" | "results")
                    | ("tools", "headers")
            ),
            Self::Gemini => matches!(
                (parent, field),
                ("functioncall" | "toolcall", "args")
                    | ("functionresponse" | "toolresponse", "response")
                    | (_, "functiondeclarations" | "labels")
            ),
        }
    }

    /// Returns why a field that is not null is refused, whatever its value is.
    pub fn forbids(self, parent: &str, field: &str) -> Option<&'static str> {
        match (self, parent, field) {
            (Self::OpenAi, _, "connectorid" | "tunnelid") => {
                Some("an MCP connector or tunnel reaches hosts outside `domains`")
            }
            (Self::Gemini, _, "urlcontext") => {
                Some("the url_context tool can fetch any URL, so the allowlist does not permit it")
            }
            (Self::OpenAi, _, "inputfileid") | (Self::Gemini, "inputconfig", "filename") => Some(
                "a batch in an uploaded file cannot be checked against `domains`; send its requests inline",
            ),
            _ => None,
        }
    }

    /// Returns whether the URL names a file that was uploaded to the API itself.
    pub fn is_own_file(self, url: &str) -> bool {
        let id = url
            .strip_prefix(GEMINI_FILES)
            .unwrap_or(url)
            .strip_prefix("files/");
        let is_id = |id: &str| {
            let id = id.strip_suffix(":download?alt=media").unwrap_or(id);
            id.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        self == Self::Gemini && id.is_some_and(is_id)
    }

    /// Formats a refusal like the API's own errors, whose message the agents display.
    pub fn error(self, refusal: &ErrorResponse) -> Value {
        let message = refusal.message();
        let (kind, status) = match refusal.status {
            StatusCode::FORBIDDEN => ("permission_error", "PERMISSION_DENIED"),
            status if status.is_server_error() => ("api_error", "UNAVAILABLE"),
            _ => ("invalid_request_error", "INVALID_ARGUMENT"),
        };
        match self {
            Self::Anthropic => {
                json!({ "type": "error", "error": { "type": kind, "message": message } })
            }
            Self::OpenAi => {
                json!({ "error": { "type": kind, "message": message, "param": null, "code": null } })
            }
            Self::Gemini => {
                json!({ "error": { "code": refusal.status.as_u16(), "message": message, "status": status } })
            }
        }
    }
}
