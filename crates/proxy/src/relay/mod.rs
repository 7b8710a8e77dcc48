//! Keeps the model APIs from being used as relays around an allowlist.
//!
//! A request can tell the API to contact another server, for example to load an image or to call an MCP
//! server. The proxy holds each body until it has found the hosts that its fields name, and asks the supervisor
//! whether the container may reach them. The body is then forwarded unchanged, or not at all.

pub mod buffer;
mod cursor;
pub mod fields;
pub mod frames;
pub mod hosts;
mod multipart;
pub mod payload;
pub mod provider;
pub mod websocket;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::{Request, StatusCode};
use tokio::time::timeout;

use crate::body::Stream;
use crate::refusal::Refusal;
use crate::supervisor::Keeper;
use agentguard_proxy_protocol::{Answer, Question};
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
    pub keeper: Arc<Keeper>,
    pub memory: MemoryBudget,
}

fn too_slow() -> Refusal {
    let why = format!(
        "the request did not arrive within {} seconds",
        RECEIVE_TIMEOUT.as_secs()
    );
    Refusal::new(StatusCode::REQUEST_TIMEOUT, why)
}

impl Inspector {
    async fn check_hosts(&self, hosts: Hosts) -> Result<(), Refusal> {
        if hosts.is_empty() {
            return Ok(());
        }
        match self.keeper.ask(Question::Relay(hosts.into_entries())).await {
            Ok((Answer::Allowed { .. }, _)) => Ok(()),
            Ok((Answer::Refused(why), _)) => Err(Refusal::forbidden(why)),
            _ => Err(Refusal::bad_gateway("the node does not answer")),
        }
    }

    async fn receive(&self, body: &mut Incoming) -> Result<Bytes, Refusal> {
        let mut buffer = Buffer::new(&self.memory);
        buffer.reserve(body.size_hint().lower())?;
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Refusal::bad_gateway("the request was cut short"))?;
            buffer.append(
                frame
                    .data_ref()
                    .ok_or(Refusal::forbidden("a request must not have trailers"))?,
            )?;
        }
        Ok(buffer.into_bytes())
    }

    async fn check_body(&self, request: &mut Request<Incoming>) -> Result<Bytes, Refusal> {
        self.provider
            .check_uri(request.uri())
            .map_err(Refusal::forbidden)?;
        let body = timeout(RECEIVE_TIMEOUT, self.receive(request.body_mut())).await;
        let body = body.map_err(|_| too_slow())??;
        self.check_hosts(payload::named_hosts(
            self.provider,
            request.headers(),
            &body,
        )?)
        .await?;
        Ok(body)
    }

    /// Returns the request with the same body, or a refusal in the API's own error format.
    pub async fn check(&self, mut request: Request<Incoming>) -> Result<Request<Stream>, Refusal> {
        if self.provider.is_exempt(request.uri(), request.headers()) {
            return Ok(request.map(|body| Stream::new(Bytes::new(), Some(body))));
        }
        match self.check_body(&mut request).await {
            Ok(body) => Ok(request.map(|_| Stream::new(body, None))),
            Err(refusal) => {
                // Many clients read no response until they have sent the whole body.
                let drain = async { while let Some(Ok(_)) = request.body_mut().frame().await {} };
                let _ = timeout(DRAIN_TIMEOUT, drain).await;
                let error = self.provider.error(&refusal).to_string();
                Err(refusal.with_body("application/json", error.into()))
            }
        }
    }
}
