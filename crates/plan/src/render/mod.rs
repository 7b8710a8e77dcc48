//! One network plan, as nftables text and as `VMID.fw`. Pure.

pub mod firewall;
pub mod nft;
