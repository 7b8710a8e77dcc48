//! The `agentguard datacenter` subcommands.

pub mod allow;
pub mod impact;
pub mod switch_on;
pub mod trial;
pub mod trial_record;
