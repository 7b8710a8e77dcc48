//! Operating system helpers that are independent of agentguard's domain. Every wait has a timeout.

pub mod bpffs;
pub mod channel;
pub mod clock;
pub mod credentials;
pub mod datagram;
pub mod dir;
pub mod files;
pub mod fs;
pub mod host;
pub mod inotify;
pub mod job_control;
pub mod mounts;
pub mod namespace;
pub mod net;
pub mod netlink;

pub mod packet_socket;
pub mod poll;
pub mod pool;
pub mod process;
pub mod random;
pub mod restart;
pub mod run;
pub mod sandbox;
mod seccomp;
pub mod signals;
pub mod sockets;
pub mod stdio;
pub mod syslog;
pub mod transcript;
