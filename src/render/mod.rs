//! Renders a network plan as nftables rules, `VMID.fw` and other text. This module performs no I/O.

pub mod briefing;
pub mod changes;
pub mod firewall;
pub mod labels;
pub mod nft;
