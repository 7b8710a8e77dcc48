//! One network plan, as nftables text and as `VMID.fw`. Pure.

pub mod briefing;
pub mod changes;
pub mod firewall;
pub mod labels;
pub mod nft;
