//! Proxmox's file formats and firewall semantics, as Proxmox reads them. Pure.
#![forbid(unsafe_code)]

pub mod firewall;
