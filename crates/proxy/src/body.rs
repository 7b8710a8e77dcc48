//! Streaming bodies that pass through unmodified, and the log entry that counts their bytes.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::supervisor::SupervisorClient;
use crate::usage::UsageScanner;
use agentguard_proxy_protocol::{LoggedRequest, ProxyMessage};

const MAX_LOGGED: usize = 300;

/// Truncates text for the log.
pub fn truncate_for_log(text: &str) -> String {
    text.chars().take(MAX_LOGGED).collect()
}

/// The log entry for one request. It is sent to the supervisor when dropped, after the request and
/// response bodies have ended.
pub struct RequestLogEntry {
    supervisor: Arc<SupervisorClient>,
    request: Mutex<LoggedRequest>,
    usage: Mutex<Option<UsageScanner>>,
}

impl RequestLogEntry {
    pub fn new(supervisor: Arc<SupervisorClient>, request: LoggedRequest) -> Arc<Self> {
        Arc::new(Self {
            supervisor,
            request: Mutex::new(request),
            usage: Mutex::default(),
        })
    }

    /// Makes the entry include the token counts found in the response.
    pub fn count_tokens(&self, scanner: UsageScanner) {
        *self.usage.lock().unwrap_or_else(PoisonError::into_inner) = Some(scanner);
    }

    pub fn edit(&self, change: impl FnOnce(&mut LoggedRequest)) {
        change(&mut self.request.lock().unwrap_or_else(PoisonError::into_inner));
    }

    pub fn refuse(&self, reason: &str) {
        self.edit(|request| request.refused = Some(truncate_for_log(reason)));
    }

    fn count(&self, direction: BodyDirection, data: &[u8]) {
        self.edit(|request| match direction {
            BodyDirection::Sent => request.sent += data.len() as u64,
            BodyDirection::Received => {
                request.received += data.len() as u64;
                if let Some(scanner) = self
                    .usage
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .as_mut()
                {
                    scanner.feed(data);
                    request.tokens = scanner.total;
                }
            }
        });
    }
}

impl Drop for RequestLogEntry {
    fn drop(&mut self) {
        self.edit(|request| {
            self.supervisor
                .report_nonblocking(ProxyMessage::Request(std::mem::take(request)))
        });
    }
}

/// The direction of a body, from the guest's point of view.
#[derive(Clone, Copy)]
pub enum BodyDirection {
    Sent,
    Received,
}

/// An HTTP body made of bytes that were already read, followed by the rest of an incoming body.
pub struct ProxyBody {
    first: Bytes,
    rest: Option<Incoming>,
    counted: Option<(Arc<RequestLogEntry>, BodyDirection)>,
}

impl ProxyBody {
    pub fn new(first: impl Into<Bytes>, rest: Option<Incoming>) -> Self {
        Self {
            first: first.into(),
            rest,
            counted: None,
        }
    }

    /// Returns a body that passes `body` on as it arrives.
    pub fn streamed(body: Incoming) -> Self {
        Self::new(Bytes::new(), Some(body))
    }

    pub fn counted(
        self,
        log_entry: Option<Arc<RequestLogEntry>>,
        direction: BodyDirection,
    ) -> Self {
        Self {
            counted: log_entry.map(|log_entry| (log_entry, direction)),
            ..self
        }
    }
}

impl Body for ProxyBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = match (self.first.is_empty(), &mut self.rest) {
            (false, _) => Some(Ok(Frame::data(std::mem::take(&mut self.first)))),
            (true, Some(rest)) => ready!(Pin::new(rest).poll_frame(context)),
            (true, None) => None,
        };
        if let Some((log_entry, direction)) = &self.counted
            && let Some(Ok(frame)) = &frame
        {
            log_entry.count(*direction, frame.data_ref().map_or(&[], |data| data));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self
            .rest
            .as_ref()
            .map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.first.len() as u64))
        })
    }
}

/// A reader that counts the bytes of one direction of a WebSocket.
struct Counted<R>(R, Option<Arc<RequestLogEntry>>, BodyDirection);

impl<R: AsyncRead + Unpin> AsyncRead for Counted<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self(reader, log_entry, direction) = &mut *self;
        let before = buffer.filled().len();
        ready!(Pin::new(reader).poll_read(context, buffer))?;
        if let Some(log_entry) = log_entry {
            log_entry.count(*direction, &buffer.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

/// Wraps a socket to count the bytes read from it. They are counted immediately, because a
/// WebSocket rarely closes cleanly.
pub fn counted(
    socket: impl AsyncRead + AsyncWrite,
    log_entry: Option<Arc<RequestLogEntry>>,
    direction: BodyDirection,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let (reader, writer) = tokio::io::split(socket);
    tokio::io::join(Counted(reader, log_entry, direction), writer)
}
