//! Responses that the proxy generates when it does not forward a request.

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use crate::body::Stream;

/// An error response, with the reason for it.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub why: String,
    /// A content type and a body that replace the plain-text reason.
    body: Option<(&'static str, Vec<u8>)>,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl ToString) -> Self {
        Self {
            status,
            why: why.to_string(),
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
        format!("agentguard: {}", self.why)
    }

    pub fn with_body(self, content_type: &'static str, body: Vec<u8>) -> Self {
        Self {
            body: Some((content_type, body)),
            ..self
        }
    }

    pub fn response(self) -> Response<Stream> {
        let text = format!("{}\n", self.message());
        let (content_type, body) = self.body.unwrap_or(("text/plain", text.into()));
        let mut response = Response::new(Stream::new(body, None));
        *response.status_mut() = self.status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }
}
