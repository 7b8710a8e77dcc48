//! Reads agentguard's tables from the kernel, and adds and removes set elements. Rules are loaded by `nft`.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h`.

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::SockProtocol;

use super::{Attributes, DUMP, GET, Socket, attribute, nest, text_attribute};
use crate::render::nft::TABLE;

/// The size of `nfgenmsg`.
pub const HEADER: usize = 4;
/// Every message about a table or something in one names the table first.
pub const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;
const SET_ELEMENTS: u16 = 3;
const LIST_ITEM: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_EXPRESSION: u16 = 7;
const EXPRESSION_DATA: u16 = 2;
const COUNTER_PACKETS: u16 = 2;
const DATA_VALUE: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Bridge = libc::NFPROTO_BRIDGE as isize,
    Inet = libc::NFPROTO_INET as isize,
    Netdev = libc::NFPROTO_NETDEV as isize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    pub key: Vec<u8>,
    /// A map's verdict, as the kernel encodes it.
    pub data: Vec<u8>,
    pub packets: u64,
}

/// An interface name as a set key.
pub fn interface_key(name: &str) -> Vec<u8> {
    let mut key = Vec::from(name);
    key.resize(libc::IFNAMSIZ, 0);
    key
}

pub fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn body(family: Family, attributes: &[Vec<u8>]) -> Vec<u8> {
    [vec![family as u8, 0, 0, 0], text_attribute(TABLE_NAME, TABLE), attributes.concat()].concat()
}

fn attributes(body: &[u8]) -> Attributes<'_> {
    Attributes::after(HEADER, body)
}

fn elements_in(body: &[u8]) -> impl Iterator<Item = Element> {
    attributes(body).nested(SET_ELEMENTS).filter_map(|(_, element)| {
        let element = Attributes(element);
        let counter = element.nested(ELEMENT_EXPRESSION).nested(EXPRESSION_DATA);
        Some(Element {
            key: element.nested(ELEMENT_KEY).get(DATA_VALUE)?.into(),
            data: element.get(ELEMENT_DATA).unwrap_or_default().into(),
            packets: counter.array(COUNTER_PACKETS).map_or(0, u64::from_be_bytes),
        })
    })
}

fn key_attribute(key: &[u8]) -> Vec<u8> {
    nest(ELEMENT_KEY, &[attribute(DATA_VALUE, key)])
}

pub struct Nftables(Socket);

impl Nftables {
    pub fn open() -> Result<Self> {
        Socket::open(SockProtocol::NetlinkNetFilter, 0)
            .map(Self)
            .context("cannot talk to nftables in the kernel")
    }

    /// What does not exist gives an empty answer.
    fn ask(&mut self, message: i32, flags: u16, family: Family, about: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        let mut bodies = match self.0.ask(kind(message), flags, body(family, about)) {
            Err(Errno::ENOENT) => Vec::new(),
            answer => answer.context("cannot read the kernel's rules")?,
        };
        // Some dumps ignore the table that was asked for.
        bodies.retain(|body| attributes(body).text(TABLE_NAME).as_deref() == Some(TABLE));
        Ok(bodies)
    }

    /// Whether the table exists and is not dormant.
    pub fn table_is_active(&mut self, family: Family) -> Result<bool> {
        let table = self.ask(libc::NFT_MSG_GETTABLE, GET, family, &[])?;
        let flags =
            table.first().and_then(|body| attributes(body).array(TABLE_FLAGS)).map(u32::from_be_bytes);
        Ok(flags.is_some_and(|flags| flags & 1 == 0))
    }

    pub fn chain_names(&mut self, family: Family) -> Result<Vec<String>> {
        let chains = self.ask(libc::NFT_MSG_GETCHAIN, DUMP, family, &[])?;
        Ok(chains.iter().filter_map(|body| attributes(body).text(CHAIN_NAME)).collect())
    }

    pub fn set_names(&mut self) -> Result<Vec<String>> {
        let sets = self.ask(libc::NFT_MSG_GETSET, DUMP, Family::Bridge, &[])?;
        Ok(sets.iter().filter_map(|body| attributes(body).text(SET_NAME)).collect())
    }

    /// A base chain's hook and policy, as the kernel encodes them. Empty if there is no such chain.
    pub fn hook(&mut self, family: Family, chain: &str) -> Result<Vec<u8>> {
        let found = self.ask(libc::NFT_MSG_GETCHAIN, GET, family, &[text_attribute(CHAIN_NAME, chain)])?;
        let parts =
            found.iter().flat_map(|body| [CHAIN_HOOK, CHAIN_POLICY].map(|kind| attributes(body).get(kind)));
        Ok(parts.flatten().flatten().copied().collect())
    }

    /// A chain's rules, as the kernel encodes them, without their handles.
    pub fn rules(&mut self, family: Family, chain: &str) -> Result<Vec<Vec<u8>>> {
        let rules = self.ask(libc::NFT_MSG_GETRULE, DUMP, family, &[text_attribute(RULE_CHAIN, chain)])?;
        Ok(rules.iter().filter_map(|body| attributes(body).get(RULE_EXPRESSIONS)).map(Vec::from).collect())
    }

    pub fn elements(&mut self, set: &str) -> Result<Vec<Element>> {
        let bodies =
            self.ask(libc::NFT_MSG_GETSETELEM, DUMP, Family::Bridge, &[text_attribute(SET_NAME, set)])?;
        Ok(bodies.iter().flat_map(|body| elements_in(body)).collect())
    }

    pub fn element(&mut self, family: Family, set: &str, key: &[u8]) -> Result<Option<Element>> {
        let about =
            [text_attribute(SET_NAME, set), nest(SET_ELEMENTS, &[nest(LIST_ITEM, &[key_attribute(key)])])];
        Ok(self
            .ask(libc::NFT_MSG_GETSETELEM, GET, family, &about)?
            .iter()
            .flat_map(|body| elements_in(body))
            .next())
    }
}
