//! The core workflow: lock a container, gather its facts, evaluate them into a plan, and apply the
//! plan.

pub mod admins;
pub mod apply;
pub mod chain;
pub mod confinement;
pub mod free_space;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gather;
pub mod held_lock;
pub mod lifecycle;
pub mod node;
pub mod permit;
pub mod reconcile;
pub mod snapshot;
pub mod state;
#[cfg(test)]
mod tests;
pub mod warm_up;
