//! Loads, inspects and records agentguard's nftables rules.

mod activation;
pub mod counters;
pub mod denial_log;
pub mod events;
pub mod inspect;
pub mod interlock;
pub mod learned;
pub mod leases;
pub mod load;
pub mod probes;
pub mod records;
