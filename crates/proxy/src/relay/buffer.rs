//! Buffers for bodies under inspection, which share one memory budget.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::ErrorResponse;

/// The largest body or WebSocket message, both before and after decompression.
pub const MAX_BODY: usize = 32 << 20;
/// The maximum total size of all buffers. Decompression and unmasking each need an additional
/// temporary copy, but only one exists at a time, because they do not yield and the runtime has one
/// thread.
const MAX_TOTAL: usize = 64 << 20;

#[derive(Clone)]
pub struct MemoryBudget(Arc<Semaphore>);

impl Default for MemoryBudget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_TOTAL)))
    }
}

pub fn too_large() -> ErrorResponse {
    let why = format!(
        "an inspected request may have at most {} MiB",
        MAX_BODY >> 20
    );
    ErrorResponse::new(StatusCode::PAYLOAD_TOO_LARGE, why)
}

pub struct Buffer {
    bytes: Vec<u8>,
    budget: MemoryBudget,
    permits: Vec<OwnedSemaphorePermit>,
}

impl Buffer {
    pub fn new(budget: &MemoryBudget) -> Self {
        Self {
            bytes: Vec::new(),
            budget: budget.clone(),
            permits: Vec::new(),
        }
    }

    /// Reserves space for more bytes. If the budget is exhausted, this returns an error that
    /// clients retry, because partially received bodies that waited for each other's memory would
    /// deadlock.
    pub fn reserve(&mut self, additional: u64) -> Result<(), ErrorResponse> {
        if additional > (MAX_BODY - self.bytes.len()) as u64 {
            return Err(too_large());
        }
        let needed = self.bytes.len() + additional as usize;
        let capacity = self.bytes.capacity();
        if needed <= capacity {
            return Ok(());
        }
        let new_capacity = needed.max(2 * capacity).min(MAX_BODY);
        let permit = self
            .budget
            .0
            .clone()
            .try_acquire_many_owned((new_capacity - capacity) as u32);
        self.permits.push(permit.map_err(|_| {
            ErrorResponse::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many large requests are in progress; try again",
            )
        })?);
        self.bytes.reserve_exact(new_capacity - self.bytes.len());
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), ErrorResponse> {
        self.reserve(bytes.len() as u64)?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// The memory returns to the budget when the last reference to the bytes is dropped.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_share_the_budget_until_their_bytes_are_dropped() {
        let budget = MemoryBudget::default();
        let reserve = |length: usize| {
            let mut buffer = Buffer::new(&budget);
            buffer
                .reserve(length as u64)
                .map(|()| buffer.into_bytes())
                .map_err(|refusal| refusal.status)
        };
        let mut held: Vec<_> = (0..512).filter_map(|_| reserve(1 << 20).ok()).collect();
        assert_eq!(held.len(), 64);
        assert_eq!(reserve(1), Err(StatusCode::SERVICE_UNAVAILABLE));
        held.clear();
        assert!(reserve(MAX_BODY).is_ok());
        assert_eq!(reserve(MAX_BODY + 1), Err(StatusCode::PAYLOAD_TOO_LARGE));
    }
}
