//! Relays a WebSocket to a model API, and checks each of the guest's messages like a request body.

use std::io;
use std::pin::pin;

use bytes::Bytes;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::buffer::{Buffer, MemoryBudget};
use super::frames::{self, Header};
use super::{DRAIN_TIMEOUT, Inspector, RECEIVE_TIMEOUT, fields, too_slow};
use crate::body::RequestLogEntry;
use crate::refusal::ErrorResponse;

const POLICY_VIOLATION: u16 = 1008;

/// Why the proxy stops reading the guest's messages.
#[derive(Debug)]
pub enum Stop {
    Refused(ErrorResponse),
    Failed(io::Error),
}

impl From<ErrorResponse> for Stop {
    fn from(refusal: ErrorResponse) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

fn truncated() -> io::Error {
    io::ErrorKind::UnexpectedEof.into()
}

async fn receive_frame(
    guest: &mut (impl AsyncBufRead + Unpin),
    header: &Header,
    buffer: &mut Buffer,
) -> Result<(), Stop> {
    buffer.append(header.as_bytes())?;
    buffer.reserve(header.payload_length())?;
    let mut payload = guest.take(header.payload_length());
    while payload.limit() > 0 {
        let bytes = payload.fill_buf().await?;
        if bytes.is_empty() {
            return Err(truncated().into());
        }
        buffer.append(bytes)?;
        let length = bytes.len();
        payload.consume(length);
    }
    Ok(())
}

/// Reads the frames of the next message. Control frames are forwarded to the server at once.
/// Returns `None` after a control frame that is outside any message.
pub async fn receive_message(
    guest: &mut (impl AsyncBufRead + Unpin),
    server: &mut (impl AsyncWrite + Unpin),
    memory: &MemoryBudget,
) -> Result<Option<Bytes>, Stop> {
    let mut message = Buffer::new(memory);
    loop {
        let header = Header::read(guest).await?.ok_or_else(truncated)?;
        let is_inside_message = !message.as_ref().is_empty();
        if !header.is_valid_from_client(is_inside_message) {
            return Err(
                ErrorResponse::forbidden("a WebSocket frame is malformed or compressed").into(),
            );
        }
        if header.is_control() {
            let mut frame = Buffer::new(memory);
            receive_frame(guest, &header, &mut frame).await?;
            server.write_all(frame.as_ref()).await?;
            server.flush().await?;
            if !is_inside_message {
                return Ok(None);
            }
        } else {
            receive_frame(guest, &header, &mut message).await?;
            if header.is_final() {
                return Ok(Some(message.into_bytes()));
            }
        }
    }
}

async fn forward_messages(
    inspector: &Inspector,
    guest: &mut (impl AsyncBufRead + Unpin),
    server: &mut (impl AsyncWrite + Unpin),
) -> Result<(), Stop> {
    while !guest.fill_buf().await?.is_empty() {
        let received = timeout(
            RECEIVE_TIMEOUT,
            receive_message(guest, server, &inspector.memory),
        )
        .await;
        let Some(message) = received.map_err(|_| too_slow())?? else {
            continue;
        };
        let hosts = fields::named_hosts(
            inspector.provider,
            &frames::unmask(&message).ok_or_else(truncated)?,
        );
        inspector
            .check_hosts(hosts.map_err(ErrorResponse::forbidden)?)
            .await?;
        server.write_all(&message).await?;
        server.flush().await?;
    }
    Ok(server.shutdown().await?)
}

/// Streams the server's frames until it closes, or until `pause` is notified. A pause takes effect
/// only between messages, where the proxy can insert its own.
async fn forward_replies(
    server: &mut (impl AsyncBufRead + Unpin),
    guest: &mut (impl AsyncWrite + Unpin),
    pause: &Notify,
) -> io::Result<()> {
    let mut is_inside_message = false;
    loop {
        tokio::select! {
            biased;
            () = pause.notified(), if !is_inside_message => return Ok(()),
            input = server.fill_buf() => input.map(drop)?,
        }
        let Some(header) = Header::read(server).await? else {
            return guest.shutdown().await;
        };
        let mut frame = AsyncReadExt::chain(
            header.as_bytes(),
            (&mut *server).take(header.payload_length()),
        );
        tokio::io::copy(&mut frame, guest).await?;
        if frame.get_ref().1.limit() > 0 {
            return Err(truncated());
        }
        if !header.is_control() {
            is_inside_message = !header.is_final();
        }
    }
}

/// Encodes the `error` event with which the Responses API rejects a request, followed by a close
/// frame.
fn rejection(inspector: &Inspector, refusal: &ErrorResponse) -> Vec<u8> {
    let mut event = inspector.provider.error(refusal);
    event["type"] = "error".into();
    event["status"] = refusal.status.as_u16().into();
    let event = frames::encode(frames::TEXT, event.to_string().as_bytes());
    [
        event,
        frames::encode(frames::CLOSE, &POLICY_VIOLATION.to_be_bytes()),
    ]
    .concat()
}

pub async fn relay(
    inspector: &Inspector,
    guest: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    log_entry: Option<&RequestLogEntry>,
) -> io::Result<()> {
    let (from_guest, mut to_guest) = tokio::io::split(guest);
    let (from_server, mut to_server) = tokio::io::split(server);
    let mut from_guest = BufReader::new(from_guest);
    let mut from_server = BufReader::new(from_server);
    let pause = Notify::new();
    let refusal = {
        let mut messages = pin!(forward_messages(inspector, &mut from_guest, &mut to_server));
        let mut replies = pin!(forward_replies(&mut from_server, &mut to_guest, &pause));
        let (outcome, has_server_closed) = tokio::select! {
            outcome = &mut messages => (outcome, false),
            outcome = &mut replies => {
                outcome?;
                (messages.await, true)
            }
        };
        let refusal = match outcome {
            Ok(()) if has_server_closed => return Ok(()),
            Ok(()) => return replies.await,
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Refused(refusal)) => refusal,
        };
        if let Some(log_entry) = log_entry {
            log_entry.refuse(&refusal.reason);
        }
        if has_server_closed {
            return Ok(());
        }
        pause.notify_one();
        timeout(DRAIN_TIMEOUT, replies).await??;
        refusal
    };
    let close = async {
        to_guest.write_all(&rejection(inspector, &refusal)).await?;
        to_guest.shutdown().await?;
        // Closing a socket that has unread data would reset it, and could destroy the error event.
        tokio::io::copy(&mut from_guest, &mut tokio::io::sink())
            .await
            .map(drop)
    };
    timeout(DRAIN_TIMEOUT, close).await?
}
