//! Logging to per-container files, to syslog, and by mail to root.

pub mod journal;
pub mod ledger;
pub mod mail;
pub mod syslog;
