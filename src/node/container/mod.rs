//! A running container: its first process, its veths, and what can be sent from inside it.

pub mod frames;
pub mod lxc;
pub mod probe;
pub mod solicit;
pub mod veths;
