//! Reads a connection's ClientHello, however many packets it spans.

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

const MAX_LENGTH: usize = 64 << 10;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// In lower case.
    pub name: Option<String>,
    /// Its ALPN.
    pub protocols: Vec<Vec<u8>>,
}

async fn parse(guest: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> Option<Hello> {
    let mut acceptor = Acceptor::default();
    while seen.len() < MAX_LENGTH {
        let start = seen.len();
        seen.reserve(2048);
        guest.read_buf(seen).await.ok().filter(|length| *length > 0)?;
        let mut new = &seen[start..];
        while !new.is_empty() {
            acceptor.read_tls(&mut new).ok()?;
            if let Some(accepted) = acceptor.accept().ok()? {
                let hello = accepted.client_hello();
                let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                let name = hello.server_name().map(|name| name.trim_end_matches('.').to_lowercase());
                return Some(Hello { name, protocols });
            }
        }
    }
    None
}

/// With all that was read. What is no ClientHello, or comes too late, has no name.
pub async fn read(guest: &mut (impl AsyncRead + Unpin), patience: Duration) -> (Hello, Vec<u8>) {
    let mut seen = Vec::new();
    let hello = timeout(patience, parse(guest, &mut seen)).await;
    (hello.ok().flatten().unwrap_or_default(), seen)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::tls::probe_hello;

    fn read_in_pieces(bytes: &[u8], size: usize) -> (Hello, Vec<u8>) {
        let (mut guest, mut ours) = tokio::io::duplex(size);
        let bytes = bytes.to_vec();
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            tokio::spawn(async move { guest.write_all(&bytes).await });
            read(&mut ours, Duration::from_secs(60)).await
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_hello_may_come_in_any_pieces(size in 1..400_usize) {
            let bytes = probe_hello("API.Example.org").unwrap();
            let (hello, seen) = read_in_pieces(&bytes, size);
            prop_assert_eq!((hello.name.as_deref(), seen), (Some("api.example.org"), bytes));
        }

        #[test]
        fn a_damaged_hello_loses_no_byte(at: prop::sample::Index, byte: u8, size in 1..400_usize) {
            let mut bytes = probe_hello("api.example.org").unwrap();
            *at.get_mut(&mut bytes) = byte;
            prop_assert!(bytes.starts_with(&read_in_pieces(&bytes, size).1));
        }
    }
}
