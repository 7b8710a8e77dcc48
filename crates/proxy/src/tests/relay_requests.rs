//! Requests and WebSocket messages to a model API, through the whole proxy.

use std::io::Write;

use flate2::write::GzEncoder;
use http_body_util::BodyExt;
use hyper::Request;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::harness::{API, Proxy, TlsPair, ending, read_through, run, send_http_2};
use crate::body::ProxyBody;
use crate::relay::frames::{self, CLOSE, CONTINUATION, PING, TEXT};

const ALLOWED: &str = r#"{ "input": [{"image_url": "https:\/\/allowed.example/a"}] }"#;
const OUTSIDE: &str = r#"{"tools":[{"type":"mcp","server_url":"https://other.example/"}]}"#;

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn post(proxy: &mut Proxy, json: &str) -> TlsPair {
    let (mut guest, server) = proxy.connect_tls(false).await;
    let body = gzip(json.as_bytes());
    let headers = format!(
        "Host: {API}\r\nContent-Encoding: gzip\r\nContent-Length: {}",
        body.len()
    );
    guest
        .write_all(format!("POST /v1/responses HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    guest.write_all(&body).await.unwrap();
    (guest, server)
}

#[test]
fn a_permitted_body_arrives_unchanged() {
    for (has_allowlist, json) in [(true, ALLOWED), (false, OUTSIDE)] {
        run(async {
            let mut proxy = Proxy::start(has_allowlist).await;
            let (_guest, mut server) = post(&mut proxy, json).await;
            read_through(&mut server, "\r\n\r\n").await;
            let sent = gzip(json.as_bytes());
            let mut received = vec![0; sent.len()];
            server.read_exact(&mut received).await.unwrap();
            assert_eq!(received, sent);
        });
    }
}

#[test]
fn a_refused_request_is_logged_and_nothing_of_it_is_sent() {
    run(async {
        let mut proxy = Proxy::start(true).await;
        let (mut guest, mut server) = post(&mut proxy, OUTSIDE).await;
        assert!(
            read_through(&mut guest, "}}")
                .await
                .starts_with("HTTP/1.1 403")
        );
        let logged = proxy.logged().await;
        assert_eq!(
            (logged.refused.unwrap().as_str(), logged.used_secret),
            ("not other.example:443", false)
        );
        drop(guest);
        assert!(server.read_u8().await.is_err());
    });
}

#[test]
fn a_refusal_over_http_2_has_the_apis_error_format() {
    run(async {
        let mut proxy = Proxy::start(true).await;
        let (guest, _server) = proxy.connect_tls(true).await;
        let request = Request::post(format!("https://{API}/v1/responses"))
            .body(ProxyBody::new(OUTSIDE, None));
        let response = send_http_2(guest, request.unwrap()).await;
        assert_eq!(response.headers()["content-type"], "application/json");
        let error: Value =
            serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap();
        assert_eq!(
            error["error"]["message"],
            "agentguard: not other.example:443"
        );
    });
}

/// Encodes a client's frame. `first` is its first byte.
fn frame(first: u8, payload: &str) -> Vec<u8> {
    let header = [
        first,
        0x80 | u8::try_from(payload.len()).unwrap(),
        1,
        2,
        3,
        4,
    ];
    header
        .into_iter()
        .chain(
            payload
                .bytes()
                .zip([1, 2, 3, 4].iter().cycle())
                .map(|(a, b)| a ^ b),
        )
        .collect()
}

fn fragments(message: &str) -> Vec<u8> {
    let (first, second) = message.split_at(40);
    [frame(TEXT, first), frame(0x80 | CONTINUATION, second)].concat()
}

async fn open_websocket(proxy: &mut Proxy) -> TlsPair {
    let (mut guest, mut server) = proxy.connect_tls(false).await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let headers =
        format!("Host: {API}\r\n{upgrade}Sec-WebSocket-Extensions: permessage-deflate\r\n");
    guest
        .write_all(format!("GET /v1/responses HTTP/1.1\r\n{headers}\r\n").as_bytes())
        .await
        .unwrap();
    assert!(
        !read_through(&mut server, "\r\n\r\n")
            .await
            .contains("deflate")
    );
    server
        .write_all(format!("HTTP/1.1 101 OK\r\n{upgrade}\r\n").as_bytes())
        .await
        .unwrap();
    read_through(&mut guest, "\r\n\r\n").await;
    (guest, server)
}

#[test]
fn a_websocket_forwards_messages_until_one_is_refused() {
    for (refused, why) in [
        (fragments(OUTSIDE), "other.example"),
        (frame(0xc0 | TEXT, "{}"), "compressed"),
    ] {
        run(async {
            let mut proxy = Proxy::start(true).await;
            let (mut guest, mut server) = open_websocket(&mut proxy).await;
            let sent = [frame(0x80 | PING, "ping"), fragments(ALLOWED)].concat();
            guest.write_all(&sent).await.unwrap();
            let mut received = vec![0; sent.len()];
            server.read_exact(&mut received).await.unwrap();
            assert_eq!(received, sent);
            // The error event has to wait for the end of the server's message.
            server.write_all(b"\x01\x04half").await.unwrap();
            read_through(&mut guest, "half").await;
            guest.write_all(&refused).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            server.write_all(b"\x80\x04rest").await.unwrap();
            let mut rest = Vec::new();
            guest.read_to_end(&mut rest).await.unwrap();
            let rest = rest.strip_prefix(b"\x80\x04rest").unwrap();
            let event = rest
                .strip_suffix(frames::encode(CLOSE, &[3, 240]).as_slice())
                .unwrap();
            let event: Value = serde_json::from_slice(&event[4..]).unwrap();
            assert!(
                event["type"] == "error"
                    && event["error"]["message"].as_str().unwrap().contains(why)
            );
            drop(guest);
            assert!(proxy.logged().await.refused.unwrap().contains(why));
            assert!(server.read_u8().await.is_err());
        });
    }
}

#[test]
fn a_new_allowlist_closes_a_websocket_that_is_not_inspected() {
    run(async {
        let mut proxy = Proxy::start(false).await;
        let (mut guest, mut server) = open_websocket(&mut proxy).await;
        let sent = fragments(OUTSIDE);
        guest.write_all(&sent).await.unwrap();
        server.read_exact(&mut vec![0; sent.len()]).await.unwrap();
        proxy.set_up(true);
        assert_eq!(
            ending(&mut guest).await,
            Some(std::io::ErrorKind::ConnectionReset)
        );
    });
}
