//! Whether what `allow`, `revoke` and `enable` were asked for is the result. A finding that refuses says it is not.

pub mod allow;
mod allowed;
mod listening;
mod revoked;
#[cfg(test)]
mod tests;

pub use allowed::{after_allow, shadow_of};
pub use listening::closed_ports;
pub use revoked::Revocation;
