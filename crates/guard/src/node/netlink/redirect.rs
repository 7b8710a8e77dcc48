//! The nftables tables inside a container that redirect its connections to agentguard's sockets.
//!
//! A plain NAT redirect runs before the guest's firewall, which would then see an unknown port and
//! drop the packet. An `accept` in this table cannot override that, and kernels may forbid rewriting
//! packets in a user namespace. A connection is therefore redirected in three steps:
//!
//! 1. Its first packet passes the guest's output or forward rules unchanged.
//! 2. In postrouting, the packet is replaced by a copy that is sent over `lo`, which firewalls trust.
//! 3. The copy creates the connection's NAT entry. Once the socket has replied, the guest's firewall
//!    accepts the remaining packets as established.
//!
//! Each table is owned by the socket that created it, so the guest's `nft flush ruleset` skips it,
//! and it is deleted when the owning process exits. `nft` cannot create such a table, because it
//! exits immediately. The tables are only a convenience: the filter outside the container enforces
//! the policy.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use agentguard_plan::model::net::Protocol;
use agentguard_sys::netlink::{
    Message, NetlinkProtocol, NetlinkSocket, SocketBuffer, constants, nest, number_attribute,
    text_attribute,
};

use super::local_address::LocalAddressWatcher;
use super::nat::{
    LOOPBACK, accept, awaits_reply_from, copy_to_loopback, discard_silently, goto,
    has_local_source, has_priority, match_input_interface, match_output_interface, match_protocol,
    opens_untranslated_connection, set_priority, track, translate_destination,
};
use super::nftables::{
    CHAIN_HOOK, CHAIN_NAME, RULE_CHAIN, RULE_EXPRESSIONS, TABLE_FLAGS, TableFamily, change_in,
    transact,
};

const OWNER: u32 = 2;
const CHAIN_TYPE: u16 = 7;

/// The encoded expressions of one rule.
pub type Rule = Vec<Vec<u8>>;

/// A chain of a redirect table.
#[derive(Clone, Copy)]
pub(super) struct Chain {
    name: &'static str,
    /// The hook of a base chain.
    hook: Option<ChainHook>,
}

#[derive(Clone, Copy)]
struct ChainHook {
    kind: &'static str,
    number: i32,
    priority: i32,
}

impl Chain {
    const fn regular(name: &'static str) -> Self {
        Self { name, hook: None }
    }

    pub(super) const fn base(
        name: &'static str,
        kind: &'static str,
        number: i32,
        priority: i32,
    ) -> Self {
        let hook = Some(ChainHook {
            kind,
            number,
            priority,
        });
        Self { name, hook }
    }
}

/// A chain priority that precedes connection tracking and the guest's raw rules.
pub(super) const BEFORE_CONNTRACK: i32 = -350;
/// A chain priority that follows connection tracking, and precedes NAT and the guest's own rules.
pub(super) const AFTER_CONNTRACK: i32 = -190;
/// A chain priority that precedes masquerading.
const BEFORE_SNAT: i32 = 90;
pub(super) const OUTPUT: i32 = constants::NF_INET_LOCAL_OUT;
pub(super) const PREROUTING: i32 = constants::NF_INET_PRE_ROUTING;

const FIRST_PACKETS: Chain = Chain::base(
    "first_packets",
    "filter",
    constants::NF_INET_POST_ROUTING,
    BEFORE_SNAT,
);
const SELECT: Chain = Chain::regular("select");
const DIVERT: Chain = Chain::regular("divert");
const TRACK_COPIES: Chain = Chain::base("track_copies", "filter", OUTPUT, BEFORE_CONNTRACK);
const TRANSLATE_COPIES: Chain = Chain::base("translate_copies", "nat", OUTPUT, AFTER_CONNTRACK);
const UNANSWERED: Chain = Chain::base("unanswered", "filter", OUTPUT, AFTER_CONNTRACK);
const UNANSWERED_NESTED: Chain =
    Chain::base("unanswered_nested", "filter", PREROUTING, AFTER_CONNTRACK);

/// The verdict that redirects a connection.
pub fn redirect() -> Vec<u8> {
    goto(DIVERT.name)
}

/// The name of a redirect table, and the sockets that it redirects to.
#[derive(Clone)]
pub struct RedirectTarget {
    pub table: &'static str,
    /// The packet priority that identifies this table's copies. Each table needs its own.
    pub copy_priority: i32,
    /// The port of the socket for each protocol. The sockets must listen on all addresses.
    pub ports: Vec<(Protocol, u16)>,
}

impl RedirectTarget {
    fn change(&self, message: i32, attributes: &[Vec<u8>]) -> Message {
        change_in(self.table, message, TableFamily::Ip, attributes)
    }

    fn new_chain(&self, chain: Chain) -> Message {
        let mut attributes = vec![text_attribute(CHAIN_NAME, chain.name)];
        if let Some(hook) = chain.hook {
            let position = [
                number_attribute(1, hook.number as u32),
                number_attribute(2, hook.priority as u32),
            ];
            attributes.push(nest(CHAIN_HOOK, &position));
            attributes.push(text_attribute(CHAIN_TYPE, hook.kind));
        }
        self.change(constants::NFT_MSG_NEWCHAIN, &attributes)
    }

    fn replace_rules(&self, chain: Chain, rules: &[Rule]) -> Vec<Message> {
        let name = || text_attribute(RULE_CHAIN, chain.name);
        let mut changes = vec![self.change(constants::NFT_MSG_DELRULE, &[name()])];
        // Each rule is inserted at the top of the chain.
        changes.extend(rules.iter().rev().map(|rule| {
            let attributes = [name(), nest(RULE_EXPRESSIONS, rule)];
            self.change(constants::NFT_MSG_NEWRULE, &attributes)
        }));
        changes
    }

    /// Builds the rules that apply NAT to the duplicated packets. A nested container cannot reach
    /// 127.0.0.1, so its connections go to `address`.
    fn translation_rules(&self, address: Option<Ipv4Addr>) -> Vec<Rule> {
        let mut rules = Vec::new();
        for &(protocol, port) in &self.ports {
            let is_copy = [has_priority(self.copy_priority), match_protocol(protocol)].concat();
            let to = |address| translate_destination(Some(address), port);
            rules.push(vec![
                is_copy.clone(),
                has_local_source(),
                to(Ipv4Addr::LOCALHOST),
            ]);
            rules.extend(address.map(|address| vec![is_copy, to(address)]));
        }
        rules
    }

    /// Builds the rules for packets that follow the first one before any reply, such as the second
    /// of two DNS queries on one socket. The guest's firewall still regards them as new.
    fn unanswered_rules(&self, uses_loopback: Vec<u8>) -> Vec<Rule> {
        let mut rules = vec![vec![uses_loopback, accept()]];
        rules.extend(self.ports.iter().map(|&(protocol, port)| {
            vec![
                match_protocol(protocol),
                awaits_reply_from(port),
                redirect(),
            ]
        }));
        rules
    }

    fn common_chains(&self) -> Vec<(Chain, Vec<Rule>)> {
        let first_packets = vec![
            vec![match_output_interface(LOOPBACK), accept()],
            vec![opens_untranslated_connection(), goto(SELECT.name)],
        ];
        let divert = vec![
            set_priority(self.copy_priority),
            copy_to_loopback(),
            discard_silently(),
        ];
        let track_copies = vec![has_priority(self.copy_priority), track()];
        vec![
            (FIRST_PACKETS, first_packets),
            (DIVERT, vec![divert]),
            (TRACK_COPIES, vec![track_copies]),
            (TRANSLATE_COPIES, self.translation_rules(None)),
            (
                UNANSWERED,
                self.unanswered_rules(match_output_interface(LOOPBACK)),
            ),
            (
                UNANSWERED_NESTED,
                self.unanswered_rules(match_input_interface(LOOPBACK)),
            ),
        ]
    }
}

/// A redirect table, which exists until this value is dropped.
pub struct RedirectTable {
    socket: Arc<Mutex<NetlinkSocket>>,
    target: RedirectTarget,
    _watcher: LocalAddressWatcher,
}

fn commit(socket: &Mutex<NetlinkSocket>, changes: Vec<Message>) -> Result<()> {
    let mut socket = socket.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(transact(&mut socket, changes)?)
}

impl RedirectTable {
    /// Creates the table in the calling thread's network namespace. It redirects nothing until
    /// [`Self::select`] is called.
    pub fn create(target: RedirectTarget) -> Result<Self> {
        Self::with_rules(target, Vec::new(), Vec::new())
    }

    /// Creates the table with its selection rules and further chains, in one transaction.
    pub(super) fn with_rules(
        target: RedirectTarget,
        selection: Vec<Rule>,
        mut chains: Vec<(Chain, Vec<Rule>)>,
    ) -> Result<Self> {
        let socket = NetlinkSocket::open(NetlinkProtocol::Netfilter)?;
        // A transaction must fit in one message, and may have a rule for each `allow` entry.
        socket.set_buffer_size(SocketBuffer::Send, 4 << 20)?;
        let socket = Arc::new(Mutex::new(socket));

        chains.push((SELECT, selection));
        chains.extend(target.common_chains());
        let flags = number_attribute(TABLE_FLAGS, OWNER);
        let mut changes = vec![target.change(constants::NFT_MSG_NEWTABLE, &[flags])];
        changes.extend(chains.iter().map(|(chain, _)| target.new_chain(*chain)));
        for (chain, rules) in &chains {
            changes.extend(target.replace_rules(*chain, rules));
        }
        commit(&socket, changes)?;

        // The watcher's thread must not keep the table alive.
        let weak_socket = Arc::downgrade(&socket);
        let watched = target.clone();
        let _watcher = LocalAddressWatcher::start(move |address| {
            let Some(socket) = weak_socket.upgrade() else {
                return Ok(());
            };
            let rules = watched.translation_rules(Some(address));
            commit(&socket, watched.replace_rules(TRANSLATE_COPIES, &rules))
        })?;
        Ok(Self {
            socket,
            target,
            _watcher,
        })
    }

    /// Replaces the rules that select the connections to redirect. They see the first packet of each
    /// connection after routing, and end in [`redirect`] or [`accept`].
    pub fn select(&self, rules: &[Rule]) -> Result<()> {
        commit(&self.socket, self.target.replace_rules(SELECT, rules))
    }
}
