//! Confines AI coding agents in Proxmox VE containers.
//!
//! Gather facts, compute a plan, apply it. A module imports only from those listed below it.

pub mod judge;

pub mod model;

pub mod pve;
