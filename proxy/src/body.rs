//! Bodies that stream through untouched, and the line of the log that counts them.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::keeper::Keeper;
use crate::messages::{Report, Request};

/// It is written when the last of the request's bodies has ended.
pub struct Line {
    keeper: Arc<Keeper>,
    request: Mutex<Request>,
}

impl Line {
    pub fn new(keeper: Arc<Keeper>, request: Request) -> Arc<Self> {
        Arc::new(Self { keeper, request: Mutex::new(request) })
    }

    pub fn edit(&self, change: impl FnOnce(&mut Request)) {
        change(&mut self.request.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.edit(|request| self.keeper.tell_later(Report::Request(std::mem::take(request))));
    }
}

#[derive(Clone, Copy)]
pub enum Direction {
    Sent,
    Received,
}

/// Some bytes at hand, and then the rest of a body.
pub struct Stream {
    first: Bytes,
    rest: Option<Incoming>,
    counted: Option<(Arc<Line>, Direction)>,
}

impl Stream {
    pub fn new(first: impl Into<Bytes>, rest: Option<Incoming>) -> Self {
        Self { first: first.into(), rest, counted: None }
    }

    pub fn counted(self, line: Option<Arc<Line>>, direction: Direction) -> Self {
        Self { counted: line.map(|line| (line, direction)), ..self }
    }
}

impl Body for Stream {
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
        if let Some((line, direction)) = &self.counted
            && let Some(Ok(frame)) = &frame
        {
            let length = frame.data_ref().map_or(0, Bytes::len) as u64;
            line.edit(|request| match direction {
                Direction::Sent => request.sent += length,
                Direction::Received => request.received += length,
            });
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.first.len() as u64))
        })
    }
}
