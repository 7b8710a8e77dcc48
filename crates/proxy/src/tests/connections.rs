//! How connections start and end: late ClientHellos, and resets in both directions.

use std::io::ErrorKind::{self, ConnectionReset, UnexpectedEof};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::{Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::harness::{API, KEY, Proxy, TlsPair, ending, read_through, reset, run, send_http_2};
use crate::body::ProxyBody;
use crate::tls::probe_hello;

const RESET: Option<ErrorKind> = Some(ConnectionReset);

#[test]
fn a_late_hello_gets_the_secret() {
    run(async {
        let mut proxy = Proxy::start(false).await;
        let guest = proxy.connect(443).await;
        let mut early = proxy.accept().await;
        let (mut guest, mut server) = proxy.handshake(guest, false).await;
        guest
            .write_all(format!("GET / HTTP/1.1\r\nHost: {API}\r\n\r\n").as_bytes())
            .await
            .unwrap();
        assert!(read_through(&mut server, "\r\n\r\n").await.contains(KEY));
        assert!(early.read_u8().await.is_err());
    });
}

#[test]
fn a_hello_that_trickles_in_is_terminated() {
    run(async {
        let mut proxy = Proxy::start(false).await;
        let mut guest = proxy.connect(443).await;
        let hello = probe_hello(API).unwrap();
        for piece in [&hello[..1], &hello[1..40]] {
            guest.write_all(piece).await.unwrap();
            tokio::time::sleep(Duration::from_millis(1100)).await;
        }
        guest.write_all(&hello[40..]).await.unwrap();
        // The server gets the proxy's own ClientHello, which has other random bytes.
        let mut received = [0; 43];
        proxy
            .accept()
            .await
            .read_exact(&mut received)
            .await
            .unwrap();
        assert!(received[0] == hello[0] && received[11..] != hello[11..43]);
    });
}

#[test]
fn an_unfinished_hello_ends_in_a_reset() {
    run(async {
        let mut proxy = Proxy::start(false).await;
        let mut guest = proxy.connect(443).await;
        guest
            .write_all(&probe_hello(API).unwrap()[..40])
            .await
            .unwrap();
        tokio::time::pause();
        assert_eq!(ending(&mut guest).await, RESET);
    });
}

#[test]
fn either_side_may_speak_first_and_late_in_another_protocol() {
    for server_speaks in [true, false] {
        run(async {
            let mut proxy = Proxy::start(false).await;
            let guest = proxy.connect(443).await;
            let server = proxy.accept().await;
            let (mut first, mut second) = if server_speaks {
                (server, guest)
            } else {
                (guest, server)
            };
            first.write_all(b"a\n").await.unwrap();
            assert_eq!(read_through(&mut second, "\n").await, "a\n");
            second.write_all(b"b\n").await.unwrap();
            assert_eq!(read_through(&mut first, "\n").await, "b\n");
        });
    }
}

/// Returns the guest's and the server's end of a connection that is in the middle of a download.
/// Port 443 is passed through, and port 80 is parsed as HTTP.
async fn download(proxy: &mut Proxy, port: u16) -> (TcpStream, TcpStream) {
    let mut guest = proxy.connect(port).await;
    guest
        .write_all(b"GET / HTTP/1.0\r\nHost: a.example\r\n\r\n")
        .await
        .unwrap();
    let mut server = proxy.accept().await;
    read_through(&mut server, "\r\n\r\n").await;
    server
        .write_all(b"HTTP/1.0 200 OK\r\n\r\nhalf")
        .await
        .unwrap();
    read_through(&mut guest, "half").await;
    (guest, server)
}

#[test]
fn a_download_ends_as_its_peer_ended_it() {
    for port in [80, 443] {
        run(async {
            let mut proxy = Proxy::start(false).await;
            let (mut guest, server) = download(&mut proxy, port).await;
            drop(server);
            assert_eq!(ending(&mut guest).await, None, "{port}");
            let (mut guest, server) = download(&mut proxy, port).await;
            reset(server);
            assert_eq!(ending(&mut guest).await, RESET, "{port}");
            let (guest, mut server) = download(&mut proxy, port).await;
            reset(guest);
            assert_eq!(ending(&mut server).await, RESET, "{port}");
        });
    }
}

#[test]
fn a_revocation_or_a_stop_resets_both_sides() {
    for (port, is_revoked) in [(80, true), (443, true), (80, false), (443, false)] {
        run(async {
            let mut proxy = Proxy::start(false).await;
            let (mut guest, mut server) = download(&mut proxy, port).await;
            if is_revoked {
                proxy.supervisor.lock().unwrap().is_revoked = true;
                proxy.set_up(false);
            } else {
                proxy.connections.abort_all();
            }
            assert_eq!(
                [ending(&mut guest).await, ending(&mut server).await],
                [RESET; 2],
                "{port}"
            );
        });
    }
}

/// The version and the extra headers of a request, and the start of its response.
const EXCHANGES: [(&str, &str, &str); 3] = [
    ("1.0", "", "HTTP/1.0 200 OK\r\n\r\nhalf"),
    (
        "1.1",
        "",
        "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhalf",
    ),
    (
        "1.1",
        "Connection: Upgrade\r\nUpgrade: websocket\r\n",
        "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x01\x04half",
    ),
];

async fn tls_download(
    proxy: &mut Proxy,
    (version, headers, response): (&str, &str, &str),
) -> TlsPair {
    let (mut guest, mut server) = proxy.connect_tls(false).await;
    guest
        .write_all(format!("GET / HTTP/{version}\r\nHost: {API}\r\n{headers}\r\n").as_bytes())
        .await
        .unwrap();
    read_through(&mut server, "\r\n\r\n").await;
    server.write_all(response.as_bytes()).await.unwrap();
    read_through(&mut guest, "half").await;
    (guest, server)
}

#[test]
fn a_terminated_connection_ends_as_its_peer_ended_it() {
    for has_allowlist in [false, true] {
        for exchange in EXCHANGES {
            run(async {
                let mut proxy = Proxy::start(has_allowlist).await;
                let (mut guest, server) = tls_download(&mut proxy, exchange).await;
                reset(server.into_inner().0);
                assert_eq!(ending(&mut guest).await, RESET, "{exchange:?}");
                let (guest, mut server) = tls_download(&mut proxy, exchange).await;
                reset(guest.into_inner().0);
                assert_eq!(ending(&mut server).await, RESET, "{exchange:?}");
                // Many servers close without a close_notify, and the client decides whether it
                // accepts that.
                let (mut guest, server) = tls_download(&mut proxy, exchange).await;
                drop(server);
                assert_eq!(
                    ending(&mut guest).await,
                    Some(UnexpectedEof),
                    "{exchange:?}"
                );
                let (mut guest, mut server) = tls_download(&mut proxy, exchange).await;
                server.shutdown().await.unwrap();
                assert_eq!(ending(&mut guest).await, None, "{exchange:?}");
            });
        }
    }
}

#[test]
fn an_idle_connection_is_closed_cleanly_at_the_server() {
    run(async {
        let mut proxy = Proxy::start(false).await;
        let complete = (
            "1.1",
            "",
            "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nhalf",
        );
        let (guest, mut server) = tls_download(&mut proxy, complete).await;
        drop(guest);
        assert_eq!(ending(&mut server).await, None);
    });
}

#[test]
fn a_broken_http_2_response_is_an_error() {
    // None breaks the whole connection instead of the stream.
    for reason in [Some(h2::Reason::NO_ERROR), Some(h2::Reason::CANCEL), None] {
        run(async {
            let mut proxy = Proxy::start(false).await;
            let (guest, server) = proxy.connect_tls(true).await;
            let request = Request::get(format!("https://{API}/"))
                .body(ProxyBody::new("", None))
                .unwrap();
            let response = tokio::spawn(send_http_2(guest, request));
            let mut server = h2::server::handshake(server).await.unwrap();
            let (_, mut respond) = server.accept().await.unwrap().unwrap();
            let mut stream = respond.send_response(Response::new(()), false).unwrap();
            stream.send_data("half".into(), false).unwrap();
            let driver = tokio::spawn(async move { while server.accept().await.is_some() {} });
            let mut body = response.await.unwrap().into_body();
            assert_eq!(
                body.frame().await.unwrap().unwrap().into_data().unwrap(),
                "half"
            );
            match reason {
                Some(reason) => stream.send_reset(reason),
                None => driver.abort(),
            }
            assert!(body.collect().await.is_err(), "{reason:?}");
        });
    }
}

#[test]
fn a_broken_http_2_upload_is_an_error() {
    for reason in [Some(h2::Reason::NO_ERROR), Some(h2::Reason::CANCEL), None] {
        run(async {
            let mut proxy = Proxy::start(false).await;
            let (guest, server) = proxy.connect_tls(true).await;
            let (mut sender, connection) = h2::client::handshake(guest).await.unwrap();
            let driver = tokio::spawn(connection);
            let request = Request::post(format!("https://{API}/")).body(()).unwrap();
            let (_response, mut stream) = sender.send_request(request, false).unwrap();
            stream.send_data("half".into(), false).unwrap();
            let mut server = h2::server::handshake(server).await.unwrap();
            let (mut request, _respond) = server.accept().await.unwrap().unwrap();
            tokio::spawn(async move { while server.accept().await.is_some() {} });
            assert_eq!(request.body_mut().data().await.unwrap().unwrap(), "half");
            match reason {
                Some(reason) => stream.send_reset(reason),
                None => driver.abort(),
            }
            assert!(
                matches!(request.body_mut().data().await, Some(Err(_))),
                "{reason:?}"
            );
        });
    }
}

#[test]
fn the_guests_connection_header_never_reaches_the_server() {
    for (method, upgrade, expected) in [
        ("GET", "websocket", Some("connection: upgrade")),
        ("GET", "h2c", None),
        ("POST", "websocket", None),
    ] {
        run(async {
            let mut proxy = Proxy::start(false).await;
            let (mut guest, mut server) = proxy.connect_tls(false).await;
            let headers =
                format!("Host: {API}\r\nConnection: Upgrade, Authorization\r\nUpgrade: {upgrade}");
            guest
                .write_all(format!("{method} / HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())
                .await
                .unwrap();
            let received = read_through(&mut server, "\r\n\r\n").await.to_lowercase();
            assert_eq!(
                received
                    .lines()
                    .find(|line| line.starts_with("connection:")),
                expected
            );
            assert_eq!(received.contains("upgrade:"), expected.is_some());
        });
    }
}
