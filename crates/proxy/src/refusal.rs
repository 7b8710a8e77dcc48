//! Responses that the proxy generates when it does not forward a request.

use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use serde_json::json;

use crate::body::ProxyBody;
use crate::github;
use crate::relay::provider::Provider;

/// The form in which a client displays the reason for an error.
#[derive(Clone, Copy)]
pub enum ErrorFormat {
    Text,
    /// A JSON object with a `message`, as the forges and Git LFS use.
    Json,
    ModelApi(Provider),
}

impl ErrorFormat {
    pub fn of<B>(host: &str, request: &Request<B>) -> Self {
        let accept = request.headers().get(ACCEPT);
        let accepts_json =
            accept.is_some_and(|value| value.to_str().is_ok_and(|text| text.contains("json")));
        match Provider::of_host(host) {
            Some(provider) => Self::ModelApi(provider),
            None if accepts_json
                || host == github::API_HOST
                || request.uri().path().starts_with("/api/") =>
            {
                Self::Json
            }
            None => Self::Text,
        }
    }
}

/// An error response, with the reason for it.
#[derive(Debug)]
pub struct ErrorResponse {
    pub status: StatusCode,
    pub reason: String,
    /// A content type and a body that replace the plain-text reason.
    body: Option<(&'static str, Vec<u8>)>,
}

impl ErrorResponse {
    pub fn new(status: StatusCode, why: impl ToString) -> Self {
        Self {
            status,
            reason: why.to_string(),
            body: None,
        }
    }

    pub fn forbidden(reason: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    pub fn bad_gateway(reason: impl ToString) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, reason)
    }

    /// Returns the reason as shown to the guest.
    pub fn message(&self) -> String {
        format!("agentguard: {}", self.reason)
    }

    pub fn with_body(self, content_type: &'static str, body: Vec<u8>) -> Self {
        Self {
            body: Some((content_type, body)),
            ..self
        }
    }

    /// Formats the reason, unless the response already has a body.
    pub fn in_format(self, format: ErrorFormat) -> Self {
        let error = match format {
            _ if self.body.is_some() => return self,
            ErrorFormat::Text => return self,
            ErrorFormat::Json => json!({ "message": self.message() }),
            ErrorFormat::ModelApi(provider) => provider.error(&self),
        };
        self.with_body("application/json", error.to_string().into())
    }

    pub fn response(self) -> Response<ProxyBody> {
        let text = format!("{}\n", self.message());
        let (content_type, body) = self.body.unwrap_or(("text/plain", text.into()));
        let mut response = Response::new(ProxyBody::new(body, None));
        *response.status_mut() = self.status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }
}
