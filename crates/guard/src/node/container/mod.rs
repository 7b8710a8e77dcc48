//! A running container: its first process, its veths, and what can be sent from inside it.

pub mod dhcp;
pub mod dns_intercept;
pub mod frames;
pub mod lock;
pub mod lxc;
pub mod quarantine_flag;
pub mod solicit;
pub mod veths;
