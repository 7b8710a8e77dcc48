//! Operations on a running container: its init process, its veths, and traffic sent from its
//! network namespace.

pub mod dhcp;
pub mod dns_intercept;
pub mod frames;
pub mod lock;
pub mod lxc;
pub mod quarantine_flag;
pub mod refusal;
pub mod solicit;
pub mod veths;
