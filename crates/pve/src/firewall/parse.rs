//! Chooses the parser for a back end.

use super::context::Context;
use super::file::{Backend, FirewallFile};
use super::{iptables, nftables};

pub(super) fn parse_file(backend: Backend, bytes: &[u8], context: Context<'_>) -> FirewallFile {
    match backend {
        Backend::Iptables => iptables::parse(bytes, context),
        Backend::Nftables => nftables::parse(bytes, context),
    }
}
