//! Each container's log, syslog, and mail to root.

pub mod journal;
pub mod mail;
pub mod syslog;
