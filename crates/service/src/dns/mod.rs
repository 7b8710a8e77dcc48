//! The service's DNS, for containers whose egress is by name.

mod admitted;
pub mod forwarders;
pub mod lookup;
pub mod resolver;
pub mod server;
