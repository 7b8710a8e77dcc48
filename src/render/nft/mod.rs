//! A container's kernel rules: what their parts are called, and the transactions that load and remove them.
//!
//! The syntax is what nft 1.0.6 accepts, and lists as text that it loads again.

mod chains;
mod names;
mod scripts;

pub use chains::chain_names;
pub use names::{
    BASE_CHAINS, Dropped, GuestSet, MAPS, MAX_TRIED, PRIVATE_SET, PROOF_ETHERTYPE, TABLE, UNBRIDGED, VETHS,
    ingress_chain, owner,
};
pub use scripts::{Load, Present, remove, remove_tables, shared, shut};

#[cfg(test)]
mod tests;
