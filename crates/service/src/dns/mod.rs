//! The service's DNS server for containers with name-based egress.

mod admitted;
pub(crate) mod forwarders;
pub(crate) mod lookup;
mod plan_cache;
pub mod resolver;
pub(crate) mod server;
