//! Facts, findings and plans. Pure.
#![forbid(unsafe_code)]

pub mod facts;
pub mod finding;
pub mod mark;
#[macro_use]
pub mod net;
pub mod plan;
pub mod text;
