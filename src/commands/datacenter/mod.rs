//! The `agentguard datacenter` subcommands.

pub mod allow;
pub mod switch_on;
pub mod trial;
