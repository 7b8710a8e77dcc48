//! Gather, judge, apply, under one lock per container.

pub mod apply;
pub mod assess;
pub mod datacenter;
pub mod gather;
pub mod lifecycle;
pub mod verify;
