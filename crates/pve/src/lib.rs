//! Proxmox's file formats and firewall semantics, interpreted as Proxmox does. This crate performs
//! no I/O.

pub mod cluster;
pub mod container;
pub mod disk;
pub mod firewall;
pub mod ha;
pub mod id;
pub mod logs;
pub mod property;
pub mod replication;
pub mod sdn;
mod sections;
pub mod storage;
pub mod template;
mod value;
