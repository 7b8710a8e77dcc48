//! Interception of a container's DNS queries, and the upstream queries that the node sends for it.

pub mod intercept;
pub mod reach;
pub mod resolv_conf;
pub mod upstream;
