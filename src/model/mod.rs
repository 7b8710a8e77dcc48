//! Facts, findings and plans. Pure.

pub mod event;
pub mod facts;
pub mod finding;
pub mod mark;
pub mod net;
pub mod plan;
pub mod text;
