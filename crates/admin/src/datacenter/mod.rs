//! The `agentguard datacenter` subcommands.

pub mod allow;
pub mod check;
pub(crate) mod impact;
pub(crate) mod preflight;
pub mod trial;
pub(crate) mod trial_record;
