//! The core workflow: lock a container, gather its facts, evaluate them into a plan, and apply the
//! plan.

pub mod admins;
pub mod apply;
pub mod chain;
pub mod confinement;
pub mod gather;
pub mod lifecycle;
pub mod permit;
pub mod reconcile;
pub mod room;
pub mod snapshot;
pub mod warm_up;
