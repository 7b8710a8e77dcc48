//! Each container's log, and mail to root.

pub mod journal;
pub mod mail;
