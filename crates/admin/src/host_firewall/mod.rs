//! The node's other firewalls, such as Docker's, and its NAT rules.

pub mod forwarding;
pub mod gather;
pub mod nat;
