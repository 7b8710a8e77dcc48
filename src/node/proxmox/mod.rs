//! Proxmox's files and tools.

pub mod cluster_lock;
pub mod layer;
pub mod pct;
pub mod peers;
pub mod pmxcfs;
pub mod pools;
pub mod snapshots;
pub mod zfs;
