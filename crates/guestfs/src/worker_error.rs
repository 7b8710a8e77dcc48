//! The error that a worker reports to its parent process.

use std::io;

use serde::{Deserialize, Serialize};

/// The cause of a failure, as far as callers need to distinguish it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The other end closed the data stream, so its error is more likely to name the cause.
    StreamClosed,
    Other,
}

impl FailureKind {
    /// Classifies an error that occurred in this process or in a worker.
    pub fn of(error: &anyhow::Error) -> Self {
        if let Some(reported) = error.downcast_ref::<WorkerError>() {
            return reported.kind;
        }
        let io_error = error
            .chain()
            .find_map(|cause| cause.downcast_ref::<io::Error>());
        match io_error.map(io::Error::kind) {
            Some(io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => Self::StreamClosed,
            _ => Self::Other,
        }
    }
}

/// A job's error in serializable form.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct WorkerError {
    kind: FailureKind,
    /// The message of the error, followed by those of its causes.
    message: String,
}

impl WorkerError {
    pub fn new(error: &anyhow::Error) -> Self {
        Self {
            kind: FailureKind::of(error),
            message: format!("{error:#}"),
        }
    }
}
