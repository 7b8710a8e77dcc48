//! Confines AI coding agents in Proxmox VE containers.
//!
//! Gather facts, compute a plan, apply it. A module imports only from the groups below its own.

pub mod cli;
pub mod hook;
pub mod watch;

pub mod commands;

pub mod guard;

pub mod node;

pub mod judge;

pub mod render;

pub mod model;
pub mod policy;

pub mod pve;

pub mod sys;
