//! DNS messages, and the queries that the node sends for a container.
//!
//! This is a separate crate so that the hookscript does not link a DNS parser.

mod findings;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod message;
pub mod reachability;
pub mod resolv_conf;
pub mod search;
pub mod upstream;
