//! Copies bytes between an SSH client and a guest's server, without interpreting them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use agentguard_sys::run;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long the server may keep the connection open after the client has closed its side.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Relays a connection until the server closes it, or until `check` fails. The end of `input` is
/// passed on as a half-close.
///
/// Each direction has its own thread, so a stalled peer cannot delay `check`.
pub(super) fn relay(
    mut input: impl Read + Send + 'static,
    mut output: impl Write + Send + 'static,
    server: TcpStream,
    check: impl Fn() -> Result<()>,
) -> Result<()> {
    server.set_nodelay(true)?;
    let (mut to_server, mut from_server) = (server.try_clone()?, server.try_clone()?);
    let input_end = run::background(move || {
        let _ = io::copy(&mut input, &mut to_server);
        let _ = to_server.shutdown(Shutdown::Write);
        Instant::now()
    })?;
    let output_end = run::background(move || io::copy(&mut from_server, &mut output))?;
    let is_disconnect = |kind| matches!(kind, ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
    let mut half_closed_at = None;
    let outcome = loop {
        match output_end.recv_timeout(CHECK_INTERVAL) {
            Ok(Err(error)) if !is_disconnect(error.kind()) => {
                break Err(error).context("the connection to the SSH server failed");
            }
            Err(RecvTimeoutError::Timeout) => {}
            _ => break Ok(()),
        }
        if let Err(error) = check() {
            break Err(error);
        }
        half_closed_at = half_closed_at.or(input_end.try_recv().ok());
        if half_closed_at.is_some_and(|time: Instant| time.elapsed() >= HALF_CLOSE_TIMEOUT) {
            break Ok(());
        }
    };
    let _ = server.shutdown(Shutdown::Both);
    outcome
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use anyhow::bail;

    use super::*;

    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (client, listener.accept().unwrap().0)
    }

    #[test]
    fn the_server_can_reply_after_the_end_of_the_input() {
        let (client, mut server) = connection();
        let (replies, output) = io::pipe().unwrap();
        std::thread::spawn(move || {
            let request = io::read_to_string(&server).unwrap();
            server.write_all(request.to_uppercase().as_bytes()).unwrap();
        });
        relay(&b"hello"[..], output, client, || Ok(())).unwrap();
        assert_eq!(io::read_to_string(replies).unwrap(), "HELLO");
    }

    #[test]
    fn a_failed_check_closes_an_idle_connection() {
        let (client, server) = connection();
        let (input, _open) = io::pipe().unwrap();
        let error = relay(input, io::sink(), client, || bail!("quarantined")).unwrap_err();
        assert_eq!(error.to_string(), "quarantined");
        assert_eq!(io::read_to_string(server).unwrap(), "");
    }
}
