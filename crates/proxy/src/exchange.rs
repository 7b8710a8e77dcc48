//! Forwards one HTTP request and its response, adding a secret if one applies.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, HeaderMap, HeaderName, HeaderValue,
    SEC_WEBSOCKET_EXTENSIONS, UPGRADE,
};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use tokio::sync::mpsc;

use crate::body::{BodyDirection, ProxyBody, RequestLogEntry, truncate_for_log};
use crate::git::{PACK_SIGNATURE, PushReader};
use crate::refusal::ErrorResponse;
use crate::relay::Inspector;
use crate::relay::provider::Provider;
use crate::rules;
use crate::supervisor::SupervisorClient;
use crate::upstream::Upstream;
use crate::usage::UsageScanner;
use agentguard_proxy_protocol::{self, ProxyQuery, SupervisorAnswer};

/// Both sides of a WebSocket upgrade, and its log entry.
pub struct Upgrade {
    pub guest: OnUpgrade,
    pub server: OnUpgrade,
    pub log_entry: Option<Arc<RequestLogEntry>>,
}

fn upgrades_only_to_websocket(headers: &HeaderMap) -> bool {
    headers
        .get_all(UPGRADE)
        .iter()
        .map(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
        .eq([true])
}

/// Returns whether the request opens a WebSocket. No other upgrade is allowed, because the guest
/// could then send unchecked requests.
fn opens_websocket<B>(request: &Request<B>) -> bool {
    request.method() == Method::GET
        && request.version() == Version::HTTP_11
        && upgrades_only_to_websocket(request.headers())
}

/// Forwards a request if it is for the connection's host. Redirects are not followed, but returned
/// to the guest like any other response.
pub async fn forward(
    mut request: Request<ProxyBody>,
    upstream: &Upstream,
    upgrades: &mpsc::Sender<Upgrade>,
    log_entry: Option<Arc<RequestLogEntry>>,
) -> Result<Response<ProxyBody>, ErrorResponse> {
    if rules::host(request.uri(), request.headers()) != upstream.target.name {
        return Err(ErrorResponse::new(
            StatusCode::MISDIRECTED_REQUEST,
            "the request names a different host than its connection",
        ));
    }
    if request.method() == Method::CONNECT {
        return Err(ErrorResponse::forbidden(
            "this proxy does not support CONNECT tunnels",
        ));
    }
    let is_websocket = opens_websocket(&request);
    if !is_websocket {
        request.headers_mut().remove(UPGRADE);
    }
    let guest_upgrade = is_websocket.then(|| hyper::upgrade::on(&mut request));
    let sent = upstream.send(request).await;
    let mut response = sent.map_err(|error| ErrorResponse::bad_gateway(format!("{error:#}")))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guest = guest_upgrade
            .filter(|_| upgrades_only_to_websocket(response.headers()))
            .ok_or(ErrorResponse::bad_gateway(
                "the server switched protocols unexpectedly",
            ))?;
        let server = hyper::upgrade::on(&mut response);
        let _ = upgrades.try_send(Upgrade {
            guest,
            server,
            log_entry: log_entry.clone(),
        });
    }
    Ok(response.map(|body| {
        ProxyBody::new(Bytes::new(), Some(body)).counted(log_entry, BodyDirection::Received)
    }))
}

/// Reads the commands of a git push and checks them against `branches`. Returns the bytes read.
async fn check_push(
    request: &mut Request<Incoming>,
    branches: &[String],
) -> Result<Vec<u8>, ErrorResponse> {
    if request.headers().contains_key(CONTENT_ENCODING) {
        return Err(ErrorResponse::forbidden("a push must not be compressed"));
    }
    let mut reader = PushReader::default();
    let mut received = Vec::new();
    let push = loop {
        if let Some(push) = reader.read(&received).map_err(ErrorResponse::forbidden)? {
            break push;
        }
        let frame = request
            .body_mut()
            .frame()
            .await
            .and_then(Result::ok)
            .ok_or(ErrorResponse::forbidden("the push is truncated"))?;
        received.extend(frame.data_ref().into_iter().flatten());
    };
    // Look at what follows the commands too, in case a server reads options that were never
    // announced.
    while received.len() < reader.commands_length() + PACK_SIGNATURE.len()
        && let Some(frame) = request.body_mut().frame().await
    {
        let frame = frame.map_err(|_| ErrorResponse::forbidden("the push is truncated"))?;
        received.extend(frame.data_ref().into_iter().flatten());
    }
    let Err(reason) = push.check(branches, &received[reader.commands_length()..]) else {
        return Ok(received);
    };
    // Drain the body, because git reads no reply until it has sent its pack.
    while let Some(Ok(_)) = request.body_mut().frame().await {}
    let refusal = ErrorResponse::new(StatusCode::OK, reason);
    let report = push.rejection(&refusal.message());
    Err(refusal.with_body("application/x-git-receive-pack-result", report))
}

async fn add_secret(
    mut request: Request<Incoming>,
    supervisor: &SupervisorClient,
    upstream: &Upstream,
    inspector: Option<&Inspector>,
) -> Result<Request<ProxyBody>, ErrorResponse> {
    let grants = match supervisor
        .query(ProxyQuery::Grants(upstream.target.clone()))
        .await
    {
        Ok((SupervisorAnswer::Grants(grants), _)) => grants,
        Ok((SupervisorAnswer::Refused(why), _)) => return Err(ErrorResponse::forbidden(why)),
        Ok((SupervisorAnswer::Failed { why, .. }, _)) => {
            return Err(ErrorResponse::bad_gateway(why));
        }
        _ => return Err(ErrorResponse::bad_gateway("the node does not answer")),
    };
    let host = upstream.target.name.as_deref().unwrap_or_default();
    let permit = rules::match_secret(&grants, host, request.method(), request.uri())
        .map_err(ErrorResponse::forbidden)?;
    let mut request = match (permit.branches, inspector) {
        (Some(branches), _) => {
            let commands = check_push(&mut request, branches).await?;
            request.map(|body| ProxyBody::new(commands, Some(body)))
        }
        (None, Some(inspector)) => inspector.check(request).await?,
        (None, None) => request.map(|body| ProxyBody::new(Bytes::new(), Some(body))),
    };
    let header = HeaderName::try_from(&permit.grant.header)
        .ok()
        .zip(HeaderValue::try_from(&permit.grant.value).ok());
    let (name, mut value) = header.ok_or(ErrorResponse::forbidden(
        "the secret is not a valid HTTP header",
    ))?;
    // Exclude the secret from HPACK compression, which would let the guest test guesses by
    // observing the size of its requests.
    value.set_sensitive(true);
    let is_websocket = opens_websocket(&request);
    let headers = request.headers_mut();
    rules::remove_credentials(headers, &grants);
    // A server drops the headers that `Connection` lists, so the guest's value is never forwarded.
    headers.remove(CONNECTION);
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    headers.insert(name, value);
    Ok(request)
}

/// Handles a request to a host that has a secret: checks it, adds the secret, forwards it and logs
/// it.
pub async fn forward_with_secret(
    request: Request<Incoming>,
    supervisor: &Arc<SupervisorClient>,
    upstream: &Upstream,
    inspector: Option<&Inspector>,
    upgrades: &mpsc::Sender<Upgrade>,
) -> Response<ProxyBody> {
    let entry = agentguard_proxy_protocol::LoggedRequest {
        method: truncate_for_log(request.method().as_str()),
        host: upstream.target.name.clone().unwrap_or_default(),
        path: truncate_for_log(request.uri().path()),
        ..agentguard_proxy_protocol::LoggedRequest::default()
    };
    let log_entry = RequestLogEntry::new(supervisor.clone(), entry);
    let forwarded = async {
        let mut request = add_secret(request, supervisor, upstream, inspector).await?;
        let is_websocket = opens_websocket(&request);
        let is_model_api = upstream
            .target
            .name
            .as_deref()
            .and_then(Provider::of_host)
            .is_some();
        if is_model_api && (is_websocket || request.method() == Method::POST) {
            // Remove these headers so that the server does not compress, which would hide the
            // messages and the token counts.
            request.headers_mut().remove(SEC_WEBSOCKET_EXTENSIONS);
            request.headers_mut().remove(ACCEPT_ENCODING);
            log_entry.count_tokens(UsageScanner::new(is_websocket));
        }
        log_entry.edit(|entry| entry.used_secret = true);
        let request =
            request.map(|body| body.counted(Some(log_entry.clone()), BodyDirection::Sent));
        forward(request, upstream, upgrades, Some(log_entry.clone())).await
    };
    let response = forwarded.await.unwrap_or_else(|refusal| {
        log_entry.refuse(&refusal.reason);
        refusal.response()
    });
    log_entry.edit(|entry| entry.status = response.status().as_u16());
    response
}
