//! Plumbing that knows nothing of agentguard. Every wait is bounded.

pub mod channel;
pub mod clock;
pub mod files;
pub mod run;
pub mod sandbox;
pub mod syslog;
