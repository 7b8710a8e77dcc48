//! Diagnoses why a guest is offline, from the observations of `verify`. Data reported by the guest
//! is used only for the text of findings.

mod link;
mod names;
#[cfg(test)]
mod tests;

pub use link::LinkFacts;
pub use names::{NameFacts, Resolution};
