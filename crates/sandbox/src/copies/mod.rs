//! Creation and removal of container copies, used by `clone` and `run`.

pub mod address_range;
pub mod clone;
pub mod followers;
pub mod free_space;
pub mod identity;
pub mod make;
pub mod method;
pub mod platform;
pub mod record;
pub mod remove;
pub mod store;
