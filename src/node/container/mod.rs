//! A running container: its first process, its veths, and what can be sent from inside it.

pub mod attach;
pub mod dhcp;
pub mod frames;
pub mod freezer;
pub mod guest;
pub mod lock;
pub mod lxc;
pub mod probe;
pub mod quarantine_flag;
pub mod reject;
pub mod solicit;
pub mod veths;
