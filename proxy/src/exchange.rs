//! One request and its response.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderName, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use tokio::sync::mpsc;

use crate::body::{Direction, Line, Stream};
use crate::git::PushReader;
use crate::keeper::Keeper;
use crate::messages::{self, Answer, Question};
use crate::rules;
use crate::upstream::Upstream;

const MAX_LOGGED: usize = 300;

/// Both sides of a WebSocket, and its line of the log.
pub struct Upgrade(pub OnUpgrade, pub OnUpgrade, pub Option<Arc<Line>>);

pub struct Refusal {
    status: StatusCode,
    why: String,
    /// In place of the reason as text.
    git_report: Option<Vec<u8>>,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl ToString) -> Self {
        Self { status, why: why.to_string(), git_report: None }
    }

    pub fn response(self) -> Response<Stream> {
        let (kind, body) = match self.git_report {
            Some(report) => ("application/x-git-receive-pack-result", report),
            None => ("text/plain", format!("agentguard: {}\n", self.why).into()),
        };
        let mut response = Response::new(Stream::new(body, None));
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }
}

fn forbidden(why: impl ToString) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, why)
}

/// Passes it on, if it is for the connection's own host. A redirect goes back to the guest like any response.
pub async fn forward(
    mut request: Request<Stream>,
    upstream: &Upstream,
    upgrades: &mpsc::Sender<Upgrade>,
    line: Option<Arc<Line>>,
) -> Result<Response<Stream>, Refusal> {
    if rules::host(request.uri(), request.headers()) != upstream.target.name {
        return Err(Refusal::new(
            StatusCode::MISDIRECTED_REQUEST,
            "the request names another host than its connection",
        ));
    }
    if request.method() == Method::CONNECT {
        return Err(forbidden("this proxy makes no tunnels"));
    }
    // After any other upgrade, the guest could send requests that nobody checks.
    let asked: Vec<_> = request.headers().get_all(UPGRADE).iter().collect();
    let is_websocket = matches!(asked[..], [only] if only.as_bytes().eq_ignore_ascii_case(b"websocket"));
    if !is_websocket {
        request.headers_mut().remove(UPGRADE);
    }
    let guests_side = is_websocket.then(|| hyper::upgrade::on(&mut request));
    let sent = upstream.send(request).await;
    let mut response = sent.map_err(|error| Refusal::new(StatusCode::BAD_GATEWAY, format!("{error:#}")))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guests_side = guests_side
            .ok_or(Refusal::new(StatusCode::BAD_GATEWAY, "the server switched protocols unasked"))?;
        let _ = upgrades.try_send(Upgrade(guests_side, hyper::upgrade::on(&mut response), line.clone()));
    }
    Ok(response.map(|body| Stream::new(Bytes::new(), Some(body)).counted(line, Direction::Received)))
}

/// Reads a push as far as its commands go. Returns those bytes.
async fn check_push(request: &mut Request<Incoming>, branches: &[String]) -> Result<Vec<u8>, Refusal> {
    if request.headers().contains_key(CONTENT_ENCODING) {
        return Err(forbidden("a push must not be compressed"));
    }
    let mut reader = PushReader::default();
    let mut seen = Vec::new();
    let push = loop {
        if let Some(push) = reader.read(&seen).map_err(forbidden)? {
            break push;
        }
        let frame = request
            .body_mut()
            .frame()
            .await
            .and_then(Result::ok)
            .ok_or(forbidden("the push was cut short"))?;
        seen.extend(frame.data_ref().into_iter().flatten());
    };
    if push.keeps_to(branches) {
        return Ok(seen);
    }
    // Git reads no reply until it has sent its pack.
    while let Some(Ok(_)) = request.body_mut().frame().await {}
    let why = format!("it may push only to {}", branches.join(", "));
    Err(Refusal {
        status: StatusCode::OK,
        git_report: Some(push.rejection(&format!("agentguard: {why}"))),
        why,
    })
}

async fn add_secret(
    mut request: Request<Incoming>,
    keeper: &Keeper,
    upstream: &Upstream,
) -> Result<Request<Stream>, Refusal> {
    let grants = match keeper.ask(Question::Grants(upstream.target.clone())).await {
        Ok((Answer::Grants(grants), _)) => grants,
        Ok((Answer::Refused(why), _)) => return Err(forbidden(why)),
        Ok((Answer::Failed { why, .. }, _)) => return Err(Refusal::new(StatusCode::BAD_GATEWAY, why)),
        _ => return Err(Refusal::new(StatusCode::BAD_GATEWAY, "the node does not answer")),
    };
    let permit = rules::permit(&grants, request.method(), request.uri()).map_err(forbidden)?;
    let commands = match permit.branches {
        Some(branches) => check_push(&mut request, branches).await?,
        None => Vec::new(),
    };
    let header =
        HeaderName::try_from(&permit.grant.header).ok().zip(HeaderValue::try_from(&permit.grant.value).ok());
    let (name, mut value) = header.ok_or(forbidden("its secret does not fit into a header"))?;
    // Or HTTP/2's compression would let the guest test guesses by the size of its own requests.
    value.set_sensitive(true);
    rules::remove_credentials(request.headers_mut(), &grants);
    // A server drops the headers that this one lists.
    if !request.headers().contains_key(UPGRADE) {
        request.headers_mut().remove(hyper::header::CONNECTION);
    }
    request.headers_mut().insert(name, value);
    Ok(request.map(|body| Stream::new(commands, Some(body))))
}

/// For a host that has a secret.
pub async fn with_secret(
    request: Request<Incoming>,
    keeper: &Arc<Keeper>,
    upstream: &Upstream,
    upgrades: &mpsc::Sender<Upgrade>,
) -> Response<Stream> {
    let short = |text: &str| text.chars().take(MAX_LOGGED).collect();
    let entry = messages::Request {
        method: short(request.method().as_str()),
        host: upstream.target.name.clone().unwrap_or_default(),
        path: short(request.uri().path()),
        ..messages::Request::default()
    };
    let line = Line::new(keeper.clone(), entry);
    let pass_on = async {
        let request = add_secret(request, keeper, upstream).await?;
        line.edit(|entry| entry.used_secret = true);
        let request = request.map(|body| body.counted(Some(line.clone()), Direction::Sent));
        forward(request, upstream, upgrades, Some(line.clone())).await
    };
    let response = pass_on.await.unwrap_or_else(|refusal| {
        line.edit(|entry| entry.refused = Some(short(&refusal.why)));
        refusal.response()
    });
    line.edit(|entry| entry.status = response.status().as_u16());
    response
}
