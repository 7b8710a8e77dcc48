//! Renders a container's nftables rules: the names of their objects, and the transactions that load
//! and remove them.
//!
//! The rules use only syntax that nft 1.0.6 accepts, and that it lists in a form that it can load
//! again.

mod builder;
mod chains;
mod dhcp;
mod drops;
mod hooks;
mod layout;
mod matches;
mod names;
mod scripts;
mod sessions;
mod shared;
mod temporary;

pub use chains::chain_names;
pub use layout::Layout;
pub use names::{
    BASE_CHAINS, Dropped, FILTERED_GROUP, FILTERED_MARK, GuestSet, MAPS, MAX_BLOCKED_CLIENTS,
    MAX_DENIED_DESTINATIONS, MAX_LEASES, MAX_SERVERS, NOTICE_GROUP, Notice, PRIVATE_SET,
    PROOF_ETHERTYPE, SHUTTER_TABLE, TABLE, UNBRIDGED, VETHS, hook_chains, is_hook_chain, owner,
};
pub use scripts::{LoadTransaction, LoadedObjects, remove};
pub use shared::{remove_tables, shared, shared_if_absent};

#[cfg(test)]
mod tests;
