//! The service's DNS server for containers with name-based egress.

mod admitted;
pub mod forwarders;
pub mod lookup;
mod plan_cache;
pub mod resolver;
pub mod server;
