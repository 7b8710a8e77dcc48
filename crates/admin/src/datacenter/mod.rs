//! The `agentguard datacenter` subcommands.

pub mod allow;
pub mod check;
pub mod impact;
pub mod preflight;
pub mod trial;
pub mod trial_record;
