//! Reads a connection's ClientHello, however many packets it spans.

use std::io;

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_LENGTH: usize = 64 << 10;
/// The first bytes of every TLS handshake record: its content type and its major version.
const HANDSHAKE_RECORD: [u8; 2] = [22, 3];

/// The fields of a ClientHello that the proxy uses.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClientHelloInfo {
    /// The server name (SNI), in lowercase.
    pub name: Option<String>,
    /// The protocols offered through ALPN.
    pub protocols: Vec<Vec<u8>>,
}

/// Returns the ClientHello and all the bytes that were read. The name is `None` if the input is not
/// a ClientHello. This waits for an incomplete ClientHello, so the caller must set a timeout.
pub async fn read(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<(ClientHelloInfo, Vec<u8>)> {
    let mut acceptor = Acceptor::default();
    let mut received = Vec::new();
    while received.len() < MAX_LENGTH
        && received
            .iter()
            .zip(HANDSHAKE_RECORD)
            .all(|(byte, expected)| *byte == expected)
    {
        let start = received.len();
        received.reserve(2048);
        if guest.read_buf(&mut received).await? == 0 {
            break;
        }
        if let Some(hello) = feed(&mut acceptor, &received[start..]) {
            return Ok((hello, received));
        }
    }
    Ok((ClientHelloInfo::default(), received))
}

/// Returns `None` while more input is needed.
fn feed(acceptor: &mut Acceptor, mut input: &[u8]) -> Option<ClientHelloInfo> {
    while !input.is_empty() {
        let accepted = acceptor
            .read_tls(&mut input)
            .ok()
            .and_then(|_| acceptor.accept().ok());
        let Some(accepted) = accepted else {
            return Some(ClientHelloInfo::default());
        };
        if let Some(accepted) = accepted {
            let hello = accepted.client_hello();
            let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
            let name = hello
                .server_name()
                .map(|name| name.trim_end_matches('.').to_lowercase());
            return Some(ClientHelloInfo { name, protocols });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::tls::probe_hello;

    fn read_in_pieces(bytes: &[u8], size: usize) -> (ClientHelloInfo, Vec<u8>) {
        let (mut guest, mut proxy) = tokio::io::duplex(size);
        let bytes = bytes.to_vec();
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(async {
                tokio::spawn(async move { guest.write_all(&bytes).await });
                read(&mut proxy).await.unwrap()
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_hello_may_come_in_any_pieces(size in 1..400_usize) {
            let bytes = probe_hello("API.Example.org").unwrap();
            let (hello, received) = read_in_pieces(&bytes, size);
            prop_assert_eq!((hello.name.as_deref(), received), (Some("api.example.org"), bytes));
        }

        #[test]
        fn a_damaged_hello_loses_no_byte(at: prop::sample::Index, byte: u8, size in 1..400_usize) {
            let mut bytes = probe_hello("api.example.org").unwrap();
            *at.get_mut(&mut bytes) = byte;
            prop_assert!(bytes.starts_with(&read_in_pieces(&bytes, size).1));
        }
    }
}
