//! Operations on a running container: its init process, its veths, and traffic sent from its
//! network namespace.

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
