//! Renders a network plan as nftables rules, `VMID.fw` and other text. This module performs no I/O.

pub mod firewall;
pub mod nft;
