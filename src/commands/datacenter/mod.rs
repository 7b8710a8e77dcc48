//! `agentguard datacenter`

pub mod allow;
pub mod switch_on;
pub mod trial;
