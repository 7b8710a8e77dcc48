//! One network plan, as nftables text and as `VMID.fw`. Pure.
#![forbid(unsafe_code)]

pub mod firewall;
pub mod nft;
