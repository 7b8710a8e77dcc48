//! Reads agentguard's tables from the kernel, and adds and removes set elements. Rules are loaded
//! by `nft`.
//!
//! The constants are from `linux/netfilter/nf_tables.h`.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::render::nft::{Layout, MAPS, PRIVATE_SET, SHUTTER_TABLE, TABLE, VETHS, owner};
use agentguard_pve::id::Vmid;
use agentguard_sys::netlink::{
    Attributes, CREATE, DUMP, GET, Message, NetlinkProtocol, NetlinkSocket, attribute, constants,
    nest, text_attribute,
};

use super::set_key::SetKey;
use crate::node::kernel;

/// The size of `nfgenmsg`.
const HEADER: usize = 4;
/// The table name is attribute 1 in every message about a table or its contents.
const TABLE_NAME: u16 = 1;
pub(super) const TABLE_FLAGS: u16 = 2;
pub(super) const CHAIN_NAME: u16 = 3;
pub(super) const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
pub(super) const RULE_CHAIN: u16 = 2;
pub(super) const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;
const SET_ELEMENTS: u16 = 3;
pub(super) const LIST_ITEM: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_TIMEOUT: u16 = 4;
const ELEMENT_EXPIRATION: u16 = 5;
const ELEMENT_EXPRESSION: u16 = 7;
pub(super) const EXPRESSION_DATA: u16 = 2;
const COUNTER_PACKETS: u16 = 2;
pub(super) const DATA_VALUE: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TableFamily {
    /// Used only inside a container.
    Ip = constants::NFPROTO_IPV4 as isize,
    Bridge = constants::NFPROTO_BRIDGE as isize,
    Inet = constants::NFPROTO_INET as isize,
    Netdev = constants::NFPROTO_NETDEV as isize,
}

/// An element of a set or map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    pub key: SetKey,
    /// A map's verdict, as the kernel encodes it.
    pub data: Vec<u8>,
    pub packets: u64,
    /// The time until the element expires, or zero if it has no timeout.
    pub expires_in: Duration,
}

pub(super) fn kind(message: i32) -> u16 {
    (constants::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn body(family: TableFamily, table: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    [
        vec![family as u8, 0, 0, 0],
        text_attribute(TABLE_NAME, table),
        attributes.concat(),
    ]
    .concat()
}

fn attributes(body: &[u8]) -> Attributes<'_> {
    Attributes::after(HEADER, body)
}

fn elements_in(body: &[u8]) -> impl Iterator<Item = Element> {
    attributes(body)
        .nested(SET_ELEMENTS)
        .filter_map(|(_, element)| {
            let element = Attributes(element);
            let counter = element.nested(ELEMENT_EXPRESSION).nested(EXPRESSION_DATA);
            Some(Element {
                key: SetKey::from_bytes(element.nested(ELEMENT_KEY).get(DATA_VALUE)?),
                data: element.get(ELEMENT_DATA).unwrap_or_default().into(),
                packets: counter.array(COUNTER_PACKETS).map_or(0, u64::from_be_bytes),
                expires_in: Duration::from_millis(
                    element
                        .array(ELEMENT_EXPIRATION)
                        .map_or(0, u64::from_be_bytes),
                ),
            })
        })
}

fn key_attribute(key: &SetKey) -> Vec<u8> {
    nest(ELEMENT_KEY, &[attribute(DATA_VALUE, key.as_bytes())])
}

/// The part of the rules that a change affected.
pub enum ChangeScope {
    Container(Vmid),
    Shared,
}

/// Classifies an nftables event. Returns `None` for changes that cannot allow more traffic: those
/// to another table, a counter, or an admitted address.
pub fn change_scope(event: &Message) -> Option<ChangeScope> {
    let event_attributes = attributes(&event.body);
    match event_attributes.text(TABLE_NAME)?.as_str() {
        TABLE => {}
        SHUTTER_TABLE => return Some(ChangeScope::Shared),
        _ => return None,
    }
    let name = match i32::from(event.kind & 0xff) {
        constants::NFT_MSG_NEWCHAIN | constants::NFT_MSG_DELCHAIN => {
            event_attributes.text(CHAIN_NAME)
        }
        constants::NFT_MSG_NEWRULE | constants::NFT_MSG_DELRULE => {
            event_attributes.text(RULE_CHAIN)
        }
        constants::NFT_MSG_NEWSETELEM | constants::NFT_MSG_DELSETELEM => {
            let set = event_attributes.text(SET_NAME)?;
            if MAPS.contains(&set.as_str()) || set == VETHS {
                let veth = elements_in(&event.body).next()?;
                return Vmid::of_veth(&veth.key.interface_name()).map(ChangeScope::Container);
            }
            return if set == PRIVATE_SET {
                Some(ChangeScope::Shared)
            } else {
                None
            };
        }
        _ => None,
    };
    Some(
        name.and_then(|name| owner(&name))
            .map_or(ChangeScope::Shared, ChangeScope::Container),
    )
}

/// Encodes a rule expression. Each expression type numbers its attributes from 1, in the order of
/// `nf_tables.h`.
pub(super) fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nest(
        LIST_ITEM,
        &[text_attribute(1, name), nest(EXPRESSION_DATA, attributes)],
    )
}

/// Builds a message that changes agentguard's table, for use in [`transact`].
pub(super) fn change(message: i32, family: TableFamily, attributes: &[Vec<u8>]) -> Message {
    change_in(TABLE, message, family, attributes)
}

pub(super) fn change_in(
    table: &str,
    message: i32,
    family: TableFamily,
    attributes: &[Vec<u8>],
) -> Message {
    let flags = if message == constants::NFT_MSG_DELSETELEM {
        0
    } else {
        CREATE
    };
    Message {
        kind: kind(message),
        flags,
        body: body(family, table, attributes),
    }
}

/// Applies the changes atomically.
pub fn transact(socket: &mut NetlinkSocket, changes: Vec<Message>) -> io::Result<()> {
    transact_if(socket, &[], changes)
}

/// Like [`transact`], but adds the attribute `condition` to the batch header.
pub fn transact_if(
    socket: &mut NetlinkSocket,
    condition: &[u8],
    mut changes: Vec<Message>,
) -> io::Result<()> {
    let batch_delimiter = |kind: i32, attributes: &[u8]| {
        let subsystem = (constants::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes();
        Message {
            kind: kind as u16,
            flags: 0,
            body: [&[0, 0], &subsystem, attributes].concat(),
        }
    };
    if let Some(last) = changes.last_mut() {
        last.flags |= GET;
    }
    changes.insert(
        0,
        batch_delimiter(constants::NFNL_MSG_BATCH_BEGIN, condition),
    );
    changes.push(batch_delimiter(constants::NFNL_MSG_BATCH_END, &[]));
    socket.exchange(&changes).map(drop)
}

/// A netlink client for the nftables tables of one name.
pub struct Nftables {
    socket: NetlinkSocket,
    table: &'static str,
    layout: Layout,
    read_ahead: HashMap<(TableFamily, &'static str), HashMap<SetKey, Element>>,
}

impl Nftables {
    pub fn open() -> Result<Self> {
        Self::open_table(TABLE)
    }

    /// Opens the tables in the layout in which they were loaded, to read the learned addresses.
    /// After an upgrade from a version that always used the `Bridge` layout, the sets are still in
    /// the bridge table.
    pub fn open_as_loaded() -> Result<Self> {
        let mut nftables = Self::open()?;
        if !nftables.dump(TableFamily::Bridge, PRIVATE_SET)?.is_empty() {
            nftables.layout = Layout::Bridge;
        }
        Ok(nftables)
    }

    /// Opens the tables with the given name, which allows reading another program's rules.
    pub fn open_table(table: &'static str) -> Result<Self> {
        let socket = NetlinkSocket::open(NetlinkProtocol::Netfilter)
            .context("cannot open an nftables netlink socket")?;
        Ok(Self {
            socket,
            table,
            layout: kernel::layout()?,
            read_ahead: HashMap::new(),
        })
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Returns the family of the table that holds the containers' chains and sets.
    pub fn filter_family(&self) -> TableFamily {
        if self.layout == Layout::Bridge {
            TableFamily::Bridge
        } else {
            TableFamily::Netdev
        }
    }

    /// Sends a query. Returns an empty list if the object does not exist.
    fn query(
        &mut self,
        message: i32,
        flags: u16,
        family: TableFamily,
        selector: &[Vec<u8>],
    ) -> Result<Vec<Vec<u8>>> {
        let mut bodies =
            match self
                .socket
                .request(kind(message), flags, body(family, self.table, selector))
            {
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                answer => answer.context("cannot read the kernel's rules")?,
            };
        // Some dumps ignore the requested table name.
        bodies.retain(|body| attributes(body).text(TABLE_NAME).as_deref() == Some(self.table));
        Ok(bodies)
    }

    pub fn table_exists(&mut self, family: TableFamily) -> Result<bool> {
        Ok(!self
            .query(constants::NFT_MSG_GETTABLE, GET, family, &[])?
            .is_empty())
    }

    /// Returns true if the table exists and is not dormant.
    pub fn table_is_active(&mut self, family: TableFamily) -> Result<bool> {
        let table = self.query(constants::NFT_MSG_GETTABLE, GET, family, &[])?;
        let flags = table
            .first()
            .and_then(|body| attributes(body).array(TABLE_FLAGS))
            .map(u32::from_be_bytes);
        Ok(flags.is_some_and(|flags| flags & 1 == 0))
    }

    pub fn chain_names(&mut self, family: TableFamily) -> Result<Vec<String>> {
        let chains = self.query(constants::NFT_MSG_GETCHAIN, DUMP, family, &[])?;
        Ok(chains
            .iter()
            .filter_map(|body| attributes(body).text(CHAIN_NAME))
            .collect())
    }

    pub fn set_names(&mut self) -> Result<Vec<String>> {
        let sets = self.query(constants::NFT_MSG_GETSET, DUMP, self.filter_family(), &[])?;
        Ok(sets
            .iter()
            .filter_map(|body| attributes(body).text(SET_NAME))
            .collect())
    }

    /// Returns a base chain's hook and policy in the kernel's encoding. The result is empty if the
    /// chain does not exist.
    pub fn hook(&mut self, family: TableFamily, chain: &str) -> Result<Vec<u8>> {
        let found = self.query(
            constants::NFT_MSG_GETCHAIN,
            GET,
            family,
            &[text_attribute(CHAIN_NAME, chain)],
        )?;
        let parts = found
            .iter()
            .flat_map(|body| [CHAIN_HOOK, CHAIN_POLICY].map(|kind| attributes(body).get(kind)));
        Ok(parts.flatten().flatten().copied().collect())
    }

    /// Returns a chain's rules in the kernel's encoding, without their handles.
    pub fn rules(&mut self, family: TableFamily, chain: &str) -> Result<Vec<Vec<u8>>> {
        let rules = self.query(
            constants::NFT_MSG_GETRULE,
            DUMP,
            family,
            &[text_attribute(RULE_CHAIN, chain)],
        )?;
        Ok(rules
            .iter()
            .filter_map(|body| attributes(body).get(RULE_EXPRESSIONS))
            .map(Vec::from)
            .collect())
    }

    pub fn dump(&mut self, family: TableFamily, set: &str) -> Result<Vec<Element>> {
        let bodies = self.query(
            constants::NFT_MSG_GETSETELEM,
            DUMP,
            family,
            &[text_attribute(SET_NAME, set)],
        )?;
        Ok(bodies.iter().flat_map(|body| elements_in(body)).collect())
    }

    pub fn elements(&mut self, set: &str) -> Result<Vec<Element>> {
        self.dump(self.filter_family(), set)
    }

    /// Looks up a key in a set of the table that holds the containers' chains.
    pub fn filter_element(&mut self, set: &str, key: &SetKey) -> Result<Option<Element>> {
        self.element(self.filter_family(), set, key)
    }

    /// Caches a set, so that [`Self::element`] no longer queries the kernel for it.
    pub fn read_ahead(&mut self, family: TableFamily, set: &'static str) -> Result<()> {
        let elements = self
            .dump(family, set)?
            .into_iter()
            .map(|element| (element.key.clone(), element));
        self.read_ahead.insert((family, set), elements.collect());
        Ok(())
    }

    pub fn element(
        &mut self,
        family: TableFamily,
        set: &str,
        key: &SetKey,
    ) -> Result<Option<Element>> {
        if let Some((_, known)) = self
            .read_ahead
            .iter()
            .find(|(cached, _)| **cached == (family, set))
        {
            return Ok(known.get(key).cloned());
        }
        let selector = [
            text_attribute(SET_NAME, set),
            nest(SET_ELEMENTS, &[nest(LIST_ITEM, &[key_attribute(key)])]),
        ];
        let bodies = self.query(constants::NFT_MSG_GETSETELEM, GET, family, &selector)?;
        Ok(bodies.iter().flat_map(|body| elements_in(body)).next())
    }

    /// Sets each key to expire after `timeout`.
    ///
    /// Before Linux 6.12, an element must be deleted to renew it, and deleting a missing element
    /// fails. Each key is therefore added, deleted and added again.
    pub fn renew(&mut self, set: &str, keys: &[SetKey], timeout: Duration) -> Result<()> {
        let timeout = attribute(ELEMENT_TIMEOUT, &(timeout.as_millis() as u64).to_be_bytes());
        let items: Vec<_> = keys
            .iter()
            .map(|key| nest(LIST_ITEM, &[key_attribute(key), timeout.clone()]))
            .collect();
        let elements = [text_attribute(SET_NAME, set), nest(SET_ELEMENTS, &items)];
        let steps = [
            constants::NFT_MSG_NEWSETELEM,
            constants::NFT_MSG_DELSETELEM,
            constants::NFT_MSG_NEWSETELEM,
        ];
        let family = self.filter_family();
        transact(
            &mut self.socket,
            steps.map(|step| change(step, family, &elements)).into(),
        )
        .with_context(|| format!("cannot add to the set {set}"))
    }

    /// Atomically removes the `old` keys and adds the `new` ones.
    pub fn replace_elements(&mut self, set: &str, old: &[SetKey], new: &[SetKey]) -> Result<()> {
        let mut steps = Vec::new();
        for (message, keys) in [
            (constants::NFT_MSG_DELSETELEM, old),
            (constants::NFT_MSG_NEWSETELEM, new),
        ] {
            let items: Vec<_> = keys
                .iter()
                .map(|key| nest(LIST_ITEM, &[key_attribute(key)]))
                .collect();
            if !items.is_empty() {
                steps.push(change(
                    message,
                    self.filter_family(),
                    &[text_attribute(SET_NAME, set), nest(SET_ELEMENTS, &items)],
                ));
            }
        }
        if steps.is_empty() {
            return Ok(());
        }
        transact(&mut self.socket, steps).with_context(|| format!("cannot change the set {set}"))
    }

    pub fn flush(&mut self, set: &str) -> Result<()> {
        let step = change(
            constants::NFT_MSG_DELSETELEM,
            self.filter_family(),
            &[text_attribute(SET_NAME, set)],
        );
        transact(&mut self.socket, vec![step])
            .with_context(|| format!("cannot empty the set {set}"))
    }
}
