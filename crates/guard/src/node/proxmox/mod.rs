//! Proxmox's files and tools.

pub mod cluster_lock;
pub mod ha;
pub mod layer;
pub mod networks;
pub mod pct;
pub mod peers;
pub mod pmxcfs;
pub mod policy_store;
pub mod pools;
pub mod secrets;
pub mod snapshots;
