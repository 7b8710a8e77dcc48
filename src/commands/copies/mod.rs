//! Creation and removal of container copies, used by `clone` and `run`.

pub mod clone;
pub mod make;
pub mod remove;
mod room;
