//! One file or folder for each thing that an admin asks, and what they share.

pub mod allow;
pub mod create;
pub mod datacenter;
pub mod disable;
pub mod doctor;
pub mod enable;
pub mod explain;
pub mod freeze;
pub mod labels;
pub mod quarantine;
pub mod rollback;
mod section;
pub mod set;
pub mod set_shared;
pub mod settings;
pub mod snapshots;
pub mod status;
pub mod steps;
mod turn;
pub mod verify;
