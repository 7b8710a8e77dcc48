//! Resolves the nexthop objects (`ip nexthop`) that routes refer to.
//!
//! `netlink-packet-route` does not support these messages. The constants are from
//! `linux/nexthop.h`.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use super::{NextHop, RouteEntry, RouteSocket};
use crate::netlink::{Attributes, DUMP, bytes_at};

const RTM_GETNEXTHOP: u16 = 106;
/// The sizes of `nhmsg` and `nexthop_grp`.
const HEADER: usize = 8;
const GROUP_MEMBER: usize = 8;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;

/// Returns an object's next hop, or `None` for a blackhole, which has no interface.
fn next_hop(object: Attributes, route: &RouteEntry) -> Option<NextHop> {
    Some(NextHop {
        interface: u32::from_ne_bytes(object.array(NHA_OIF)?),
        gateway: match route.destination {
            IpAddr::V4(_) => object.array::<4>(NHA_GATEWAY).map(IpAddr::from),
            IpAddr::V6(_) => object.array::<16>(NHA_GATEWAY).map(IpAddr::from),
        },
    })
}

/// Fills in the next hops of unresolved routes from a dump of the nexthop objects.
///
/// If an object is missing from the dump, it has just been deleted, and its routes with it.
pub(super) fn resolve(routes: &mut [RouteEntry], dump: &[Vec<u8>]) {
    let objects: BTreeMap<u32, Attributes> = dump
        .iter()
        .map(|body| Attributes::after(HEADER, body))
        .filter_map(|object| Some((u32::from_ne_bytes(object.array(NHA_ID)?), object)))
        .collect();
    for route in routes.iter_mut().filter(|route| route.is_unresolved()) {
        let Some(&object) = route.nexthop_object.and_then(|id| objects.get(&id)) else {
            continue;
        };
        // A group cannot contain other groups.
        route.next_hops = match object.get(NHA_GROUP) {
            Some(members) => members
                .chunks(GROUP_MEMBER)
                .filter_map(|member| objects.get(&u32::from_ne_bytes(bytes_at(member, 0)?)))
                .filter_map(|&member| next_hop(member, route))
                .collect(),
            None => next_hop(object, route).into_iter().collect(),
        };
    }
}

impl RouteSocket {
    /// Fills in the next hops of unresolved routes. It sends no request if there are none.
    pub(super) fn resolve_nexthop_objects(&mut self, routes: &mut [RouteEntry]) -> io::Result<()> {
        if routes.iter().any(RouteEntry::is_unresolved) {
            let dump = self.0.request(RTM_GETNEXTHOP, DUMP, vec![0; HEADER])?;
            resolve(routes, &dump);
        }
        Ok(())
    }
}
