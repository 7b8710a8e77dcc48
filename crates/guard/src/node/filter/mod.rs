//! The kernel's rules: loading them, inspecting them, and the records of them.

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
