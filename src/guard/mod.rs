//! Gather, judge, apply, under one lock per container.

pub mod admin;
pub mod apply;
pub mod assess;
pub mod chain;
pub mod datacenter;
pub mod doctor;
pub mod explain;
pub mod gather;
pub mod lifecycle;
pub mod log;
pub mod lookup;
pub mod reconcile;
pub mod status;
pub mod switch_on;
pub mod upkeep;
pub mod verify;
