//! One file or folder for each thing that an admin asks, and what they share.

pub mod allow;
pub mod copies;
pub mod cp;
pub mod create;
pub mod datacenter;
pub mod diff;
pub mod disable;
pub mod doctor;
pub mod enable;
pub mod exec;
pub mod explain;
pub mod freeze;
pub mod labels;
mod new_vmid;
pub mod quarantine;
pub mod rollback;
pub mod run;
mod section;
pub mod set;
pub mod set_shared;
pub mod settings;
pub mod snapshots;
pub mod states;
pub mod status;
pub mod steps;
mod turn;
pub mod verify;
