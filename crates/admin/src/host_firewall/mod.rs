//! The node's other firewalls, such as Docker's, and its NAT rules.

pub(crate) mod forwarding;
pub mod gather;
pub(crate) mod nat;
