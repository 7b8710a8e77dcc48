//! The service's DNS, for containers whose egress is by name.

pub mod lookup;
pub mod resolver;
pub mod server;
