//! Forwards one HTTP request and its response, adding a secret if one applies.

use std::sync::Arc;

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
use crate::refusal::{ErrorFormat, ErrorResponse};
use crate::relay::provider::Provider;
use crate::relay::{self, Inspector};
use crate::rules::{self, Mismatch, SecretMatch};
use crate::supervisor::SupervisorClient;
use crate::upstream::Upstream;
use crate::usage::UsageScanner;
use crate::{anonymous, github};
use agentguard_proxy_protocol::{self, Grant, HostAccess, ProxyQuery, SupervisorAnswer};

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
    Ok(response.map(|body| ProxyBody::streamed(body).counted(log_entry, BodyDirection::Received)))
}

/// Reads the commands of a git push and checks them against each secret's branches. Returns the
/// bytes read.
async fn check_push(
    request: &mut Request<Incoming>,
    limits: &[&[String]],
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
    let following = &received[reader.commands_length()..];
    let Err(reason) = limits
        .iter()
        .try_for_each(|branches| push.check(branches, following))
    else {
        return Ok(received);
    };
    // Drain the body, because git reads no reply until it has sent its pack.
    while let Some(Ok(_)) = request.body_mut().frame().await {}
    let refusal = ErrorResponse::new(StatusCode::OK, reason);
    let report = push.rejection(&refusal.message());
    Err(refusal.with_body("application/x-git-receive-pack-result", report))
}

async fn host_access(
    supervisor: &SupervisorClient,
    upstream: &Upstream,
) -> Result<HostAccess, ErrorResponse> {
    let query = ProxyQuery::Grants(upstream.target.clone());
    match supervisor.query(query).await {
        Ok((SupervisorAnswer::Grants(access), _)) => Ok(access),
        Ok((SupervisorAnswer::Refused(why), _)) => Err(ErrorResponse::forbidden(why)),
        Ok((SupervisorAnswer::Failed { why, .. }, _)) => Err(ErrorResponse::bad_gateway(why)),
        _ => Err(ErrorResponse::bad_gateway("the node does not answer")),
    }
}

/// Replaces the guest's credentials with the secrets that apply.
fn add_secrets(
    request: &mut Request<ProxyBody>,
    grants: &[Grant],
    matches: &[SecretMatch],
) -> Result<(), ErrorResponse> {
    let is_websocket = opens_websocket(request);
    let headers = request.headers_mut();
    rules::remove_credentials(headers, grants);
    // A server drops the headers that `Connection` lists, so the guest's value is never forwarded.
    headers.remove(CONNECTION);
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    for SecretMatch { grant, .. } in matches {
        let header = HeaderName::try_from(&grant.header)
            .ok()
            .zip(HeaderValue::try_from(&grant.value).ok());
        let (name, mut value) = header.ok_or(ErrorResponse::forbidden(
            "the secret is not a valid HTTP header",
        ))?;
        // Exclude the secret from HPACK compression, which would let the guest test guesses by
        // observing the size of its requests.
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(())
}

/// The context of one request to a host that has a secret.
struct Exchange<'a> {
    host: &'a str,
    upstream: &'a Upstream,
    inspector: Option<&'a Inspector>,
    upgrades: &'a mpsc::Sender<Upgrade>,
    log_entry: &'a Arc<RequestLogEntry>,
}

impl Exchange<'_> {
    async fn check_body(
        &self,
        mut request: Request<Incoming>,
        matches: &[SecretMatch<'_>],
    ) -> Result<Request<ProxyBody>, ErrorResponse> {
        let limits: Vec<_> = matches.iter().filter_map(|found| found.branches).collect();
        if !limits.is_empty() {
            let commands = check_push(&mut request, &limits).await?;
            return Ok(request.map(|body| ProxyBody::new(commands, Some(body))));
        }
        if let Some(inspector) = self.inspector {
            return inspector.check(request).await;
        }
        Ok(request.map(ProxyBody::streamed))
    }

    async fn send(
        &self,
        request: Request<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ErrorResponse> {
        let log_entry = Some(self.log_entry.clone());
        let request = request.map(|body| body.counted(log_entry.clone(), BodyDirection::Sent));
        forward(request, self.upstream, self.upgrades, log_entry).await
    }

    async fn send_with_secrets(
        &self,
        request: Request<Incoming>,
        grants: &[Grant],
        matches: &[SecretMatch<'_>],
    ) -> Result<Response<ProxyBody>, ErrorResponse> {
        let mut request = self.check_body(request, matches).await?;
        add_secrets(&mut request, grants, matches)?;
        let is_websocket = opens_websocket(&request);
        let is_model_api = Provider::of_host(self.host).is_some();
        if is_model_api && (is_websocket || request.method() == Method::POST) {
            // Remove these headers so that the server does not compress, which would hide the
            // messages and the token counts.
            request.headers_mut().remove(SEC_WEBSOCKET_EXTENSIONS);
            request.headers_mut().remove(ACCEPT_ENCODING);
            self.log_entry.count_tokens(UsageScanner::new(is_websocket));
        }
        self.log_entry.edit(|entry| entry.used_secret = true);
        let uri = request.uri().clone();
        let mut response = self.send(request).await?;
        github::rewrite_links(self.host, uri.path(), response.headers_mut());
        Ok(response)
    }

    /// Forwards a request that no secret applies to, for the given reason.
    async fn send_anonymously(
        &self,
        request: Request<Incoming>,
        reason: &str,
    ) -> Result<Response<ProxyBody>, ErrorResponse> {
        let mut request = self.check_body(request, &[]).await?;
        anonymous::strip_headers(request.headers_mut());
        self.log_entry.edit(|entry| entry.anonymous = true);
        let response = self.send(request).await?;
        anonymous::explain(self.host, response.status(), reason).map_or(Ok(response), Err)
    }

    async fn run(
        &self,
        request: Request<Incoming>,
        supervisor: &SupervisorClient,
    ) -> Result<Response<ProxyBody>, ErrorResponse> {
        let HostAccess {
            grants,
            allows_anonymous,
        } = host_access(supervisor, self.upstream).await?;
        let reason = match rules::match_secrets(&grants, self.host, request.method(), request.uri())
        {
            Ok(matches) => {
                match rules::refuse_subscription(self.host, request.headers(), &grants) {
                    Ok(()) => return self.send_with_secrets(request, &grants, &matches).await,
                    Err(reason) => reason,
                }
            }
            Err(Mismatch::Uncovered(reason)) if anonymous::only_reads(&request) => {
                if allows_anonymous {
                    return self.send_anonymously(request, &reason).await;
                }
                format!(
                    "{reason}; to read without credentials, the policy must also allow {}",
                    self.host
                )
            }
            Err(Mismatch::Uncovered(reason)) => reason,
            Err(Mismatch::Unsafe(reason)) => reason.into(),
        };
        relay::drain(&mut request.into_body()).await;
        Err(ErrorResponse::forbidden(reason))
    }
}

/// Handles a request to a host that has a secret: checks it, adds the secrets that apply, forwards
/// it and logs it.
pub async fn forward_with_secret(
    request: Request<Incoming>,
    supervisor: &Arc<SupervisorClient>,
    upstream: &Upstream,
    inspector: Option<&Inspector>,
    upgrades: &mpsc::Sender<Upgrade>,
) -> Response<ProxyBody> {
    let host = upstream.target.name.as_deref().unwrap_or_default();
    let entry = agentguard_proxy_protocol::LoggedRequest {
        method: truncate_for_log(request.method().as_str()),
        host: host.into(),
        path: truncate_for_log(request.uri().path()),
        ..agentguard_proxy_protocol::LoggedRequest::default()
    };
    let log_entry = &RequestLogEntry::new(supervisor.clone(), entry);
    let format = ErrorFormat::of(host, &request);
    let exchange = Exchange {
        host,
        upstream,
        inspector,
        upgrades,
        log_entry,
    };
    let response = exchange
        .run(request, supervisor)
        .await
        .unwrap_or_else(|refusal| {
            log_entry.refuse(&refusal.reason);
            refusal.in_format(format).response()
        });
    log_entry.edit(|entry| entry.status = response.status().as_u16());
    response
}
