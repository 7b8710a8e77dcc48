//! The kernel's rules: loading them, inspecting them, and the records of them.

pub mod counters;
pub mod denial_log;
pub mod events;
pub mod inspect;
pub mod learned;
pub mod leases;
pub mod load;
pub mod probes;
pub mod records;
