//! Making and removing copies of a container: `clone`, `destroy`, and the same work for `run`.

pub mod clone;
pub mod destroy;
pub mod make;
pub mod remove;
