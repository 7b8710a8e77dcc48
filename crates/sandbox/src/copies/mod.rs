//! Creation and removal of container copies, used by `clone` and `run`.

pub mod address_range;
pub mod clone;
pub mod followers;
pub(crate) mod free_space;
pub(crate) mod identity;
pub mod make;
pub(crate) mod method;
pub(crate) mod platform;
pub mod record;
pub(crate) mod remove;
pub mod store;
