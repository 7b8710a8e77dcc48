//! The service's DNS server for containers with name-based egress.

mod admitted;
pub mod forwarders;
pub mod lookup;
pub mod resolver;
pub mod server;
