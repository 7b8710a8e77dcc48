//! Facts, findings and plans. Pure.
#![forbid(unsafe_code)]

pub mod finding;
