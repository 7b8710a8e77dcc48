//! `agentguard datacenter`

pub mod switch_on;
pub mod trial;
