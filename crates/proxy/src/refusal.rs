//! Responses that the proxy generates when it does not forward a request.

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use crate::body::ProxyBody;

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
