//! Why a guest is offline, from what `verify` has seen. What the guest says only ever words a finding.

mod link;
mod names;
#[cfg(test)]
mod tests;

pub use link::LinkFacts;
pub use names::{NameFacts, Resolution};
