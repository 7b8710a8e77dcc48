//! Keeps the model APIs from being used as relays around an allowlist.
//!
//! A request can tell the API to contact another server, for example to load an image or to call an
//! MCP server. The proxy holds each body until it has found the hosts that its fields name, and
//! asks the supervisor whether the container may reach them. The body is then forwarded unchanged,
//! or not at all.

pub(crate) mod buffer;
mod cursor;
pub(crate) mod fields;
pub(crate) mod frames;
pub(crate) mod hosts;
mod multipart;
pub(crate) mod payload;
pub(crate) mod provider;
pub(crate) mod websocket;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::{Request, StatusCode};
use tokio::time::timeout;

use crate::body::ProxyBody;
use crate::refusal::ErrorResponse;
use crate::supervisor::SupervisorClient;
use agentguard_proxy_protocol::{ProxyQuery, SupervisorAnswer};
use buffer::{Buffer, MemoryBudget};
use hosts::Hosts;
use provider::Provider;

/// The time in which a body or a WebSocket message must arrive, since it holds memory until then.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(300);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Checks the requests of one connection to a model API.
#[derive(Clone)]
pub struct Inspector {
    pub provider: Provider,
    pub supervisor: Arc<SupervisorClient>,
    pub memory: MemoryBudget,
}

fn too_slow() -> ErrorResponse {
    let why = format!(
        "the request did not arrive within {} seconds",
        RECEIVE_TIMEOUT.as_secs()
    );
    ErrorResponse::new(StatusCode::REQUEST_TIMEOUT, why)
}

/// Reads a whole body into memory.
pub async fn receive(body: &mut Incoming, memory: &MemoryBudget) -> Result<Bytes, ErrorResponse> {
    let read = async {
        let mut buffer = Buffer::new(memory);
        buffer.reserve(body.size_hint().lower())?;
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|_| ErrorResponse::bad_gateway("the request was cut short"))?;
            buffer.append(
                frame
                    .data_ref()
                    .ok_or(ErrorResponse::forbidden("a request must not have trailers"))?,
            )?;
        }
        Ok(buffer.into_bytes())
    };
    timeout(RECEIVE_TIMEOUT, read)
        .await
        .map_err(|_| too_slow())?
}

/// Discards the rest of a refused request, because many clients read no response until they have
/// sent the whole body.
pub async fn drain(body: &mut Incoming) {
    let discard = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = timeout(DRAIN_TIMEOUT, discard).await;
}

impl Inspector {
    async fn check_hosts(&self, hosts: Hosts) -> Result<(), ErrorResponse> {
        if hosts.is_empty() {
            return Ok(());
        }
        match self
            .supervisor
            .query(ProxyQuery::Relay(hosts.into_entries()))
            .await
        {
            Ok((SupervisorAnswer::Allowed { .. }, _)) => Ok(()),
            Ok((SupervisorAnswer::Refused(why), _)) => Err(ErrorResponse::forbidden(why)),
            _ => Err(ErrorResponse::bad_gateway("the node does not answer")),
        }
    }

    async fn check_body(&self, request: &mut Request<Incoming>) -> Result<Bytes, ErrorResponse> {
        self.provider
            .check_uri(request.uri())
            .map_err(ErrorResponse::forbidden)?;
        let body = receive(request.body_mut(), &self.memory).await?;
        self.check_hosts(payload::named_hosts(
            self.provider,
            request.headers(),
            &body,
        )?)
        .await?;
        Ok(body)
    }

    /// Returns the request with the same body, or a refusal.
    pub async fn check(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<Request<ProxyBody>, ErrorResponse> {
        if self.provider.is_exempt(request.uri(), request.headers()) {
            return Ok(request.map(ProxyBody::streamed));
        }
        match self.check_body(&mut request).await {
            Ok(body) => Ok(request.map(|_| ProxyBody::new(body, None))),
            Err(refusal) => {
                drain(request.body_mut()).await;
                Err(refusal)
            }
        }
    }
}
