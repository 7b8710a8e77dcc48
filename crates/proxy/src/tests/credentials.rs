//! Which credentials reach the server, through the whole proxy.

use agentguard_proxy_protocol::Grant;
use tokio::io::AsyncWriteExt;

use super::harness::{API, KEY, Proxy, grant, read_through, run};

/// Sends a request, given without its Host header. Returns the headers that the server received, or
/// the proxy's refusal.
fn exchange(grants: &[Grant], allows_anonymous: bool, request: &str) -> Result<String, String> {
    let (line, rest) = request.split_once('\n').unwrap_or((request, "\n"));
    let request = format!("{line} HTTP/1.1\nHost: {API}\n{rest}").replace('\n', "\r\n");
    let mut outcome = None;
    run(async {
        let mut proxy = Proxy::start(false).await;
        proxy.supervisor.lock().unwrap().grants = Some(grants.into());
        proxy.supervisor.lock().unwrap().allows_anonymous = allows_anonymous;
        let (mut guest, mut server) = proxy.connect_tls(false).await;
        guest.write_all(request.as_bytes()).await.unwrap();
        outcome = Some(tokio::select! {
            received = read_through(&mut server, "\r\n\r\n") => Ok(received.to_lowercase()),
            refusal = read_through(&mut guest, "}}") => Err(refusal),
        });
    });
    outcome.unwrap()
}

#[test]
fn every_secret_that_applies_is_sent_once_per_header() {
    let grants = [
        grant("authorization", "first", "/v1/*"),
        grant("authorization", "second", "/*"),
        grant("x-gateway-key", "gateway", "/v1/*"),
    ];
    let both = exchange(&grants, false, "GET /v1/chat").unwrap();
    assert!(both.contains("authorization: first") && both.contains("x-gateway-key: gateway"));
    assert!(!both.contains("second"));
    let one = exchange(&grants, false, "GET /v2\nX-Gateway-Key: own\n\n").unwrap();
    assert!(one.contains("authorization: second") && !one.contains("gateway"));
}

#[test]
fn an_uncovered_read_is_forwarded_without_credentials_only_if_the_host_is_allowed() {
    let grants = [grant("authorization", KEY, "/v1/*")];
    let own = "Authorization: own\nCookie: own\nX-Unknown-Key: own\nRange: bytes=1-";
    let fetch = "Content-Type: application/x-git-upload-pack-request\nContent-Length: 4\n\n0000";
    for request in [
        format!("GET /public\n{own}\n\n"),
        format!("HEAD /public\n{own}\n\n"),
        format!("POST /a/b.git/git-upload-pack\n{own}\n{fetch}"),
    ] {
        let received = exchange(&grants, true, &request).unwrap();
        assert!(received.contains("range: bytes=1-"), "{received}");
        assert!(
            !received.contains("own") && !received.contains(KEY),
            "{received}"
        );
    }
    let refusal = exchange(&grants, false, "GET /public").unwrap_err();
    assert!(refusal.contains("the policy must also allow"));
    for request in [
        "POST /public",
        "DELETE /public",
        "GET /public\nContent-Length: 1\n\na",
        "GET /public\nConnection: Upgrade\nUpgrade: websocket\n\n",
        "GET /public?access_token=own",
        "GET /public?_method=DELETE",
        "GET /a/b.git/info/refs?service=git-receive-pack",
        "POST /a/b.git/git-upload-pack\nContent-Length: 3\n\na=b",
    ] {
        let refusal = exchange(&grants, true, request).unwrap_err();
        assert!(refusal.starts_with("HTTP/1.1 403"), "{request}");
    }
}

#[test]
fn a_subscription_token_is_never_replaced_with_the_key() {
    let grants = [grant("authorization", KEY, "/v1/*")];
    let send = |header: &str| exchange(&grants, true, &format!("POST /v1/chat\n{header}\n\n"));
    assert!(
        send("Authorization: Bearer agentguard-placeholder")
            .unwrap()
            .contains(KEY)
    );
    for header in [
        "Authorization: Bearer eyJhbGci.made.up",
        "X-Api-Key: sk-ant-oat01-made-up",
    ] {
        let refusal = send(header).unwrap_err();
        assert!(
            refusal.contains("subscription token cannot be used"),
            "{refusal}"
        );
    }
}
