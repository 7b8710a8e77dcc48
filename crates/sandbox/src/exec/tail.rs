//! Keeps the end of a command's output, for an error message.

use std::io::Write;
use std::sync::{Arc, Mutex};

use agentguard_plan::model::text::sanitize;

const MAX_TAIL: usize = 16 << 10;

/// A buffer that keeps the last `MAX_TAIL` bytes of a command's output.
#[derive(Clone, Default)]
pub struct OutputTail(Arc<Mutex<Vec<u8>>>);

impl Write for OutputTail {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if let Ok(mut kept) = self.0.lock() {
            kept.extend(bytes);
            let excess = kept.len().saturating_sub(MAX_TAIL);
            kept.drain(..excess);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl OutputTail {
    /// Returns the last `count` lines, on one line.
    pub fn last_lines(&self, count: usize) -> String {
        let text = self
            .0
            .lock()
            .map(|kept| String::from_utf8_lossy(&kept).into_owned())
            .unwrap_or_default();
        let lines: Vec<_> = text
            .split(['\n', '\r'])
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .collect();
        sanitize(&lines[lines.len().saturating_sub(count)..].join("; "))
    }
}
