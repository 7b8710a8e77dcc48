//! Rule expressions for the [redirect tables](super::redirect) inside a container.
//!
//! Each function returns the encoded expressions for the `nft` syntax in its comment. The constants
//! are from `linux/netfilter/nf_tables.h`.

use std::net::Ipv4Addr;

use agentguard_plan::model::net::{Net, Protocol};
use agentguard_sys::netlink::{attribute, constants, nest, number_attribute, text_attribute};

use super::nftables::{DATA_VALUE, expression};

/// The index of `lo` in every network namespace.
pub(super) const LOOPBACK: u32 = 1;
/// The offset of the destination address in the IPv4 header.
const DESTINATION_OFFSET: u32 = 16;
const DATA_VERDICT: u16 = 2;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_SOURCE: u32 = 1;
const FIB_OF_DESTINATION: u32 = 2;
const SOCKET_TRANSPARENT: u32 = 0;
const CT_STATE: u32 = 0;
const CT_STATUS: u32 = 2;
const CT_SOURCE_PORT: u32 = 11;
const CT_ZONE: u32 = 17;
const CT_REPLY_DIRECTION: u8 = 1;
const STATE_NEW: u32 = 1 << 3;
const STATUS_CONFIRMED: u32 = 1 << 3;
const STATUS_DNAT: u32 = 1 << 5;
const NAT_DESTINATION: u32 = 1;
/// A packet queue that no program is expected to read.
const UNUSED_QUEUE: u16 = 0x6167;
const REGISTER: u32 = constants::NFT_REG_1 as u32;
const SECOND_REGISTER: u32 = REGISTER + 1;

/// Encodes an expression whose attributes are all numbers.
fn numeric(name: &str, attributes: &[(u16, u32)]) -> Vec<u8> {
    let attributes: Vec<_> = attributes
        .iter()
        .map(|&(kind, number)| number_attribute(kind, number))
        .collect();
    expression(name, &attributes)
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nest(kind, &[attribute(DATA_VALUE, bytes)])
}

fn register() -> Vec<u8> {
    number_attribute(1, REGISTER)
}

fn store(register: u32, bytes: &[u8]) -> Vec<u8> {
    expression(
        "immediate",
        &[number_attribute(1, register), value(2, bytes)],
    )
}

fn compare(how: i32, bytes: &[u8]) -> Vec<u8> {
    expression(
        "cmp",
        &[register(), number_attribute(2, how as u32), value(3, bytes)],
    )
}

fn equals(bytes: &[u8]) -> Vec<u8> {
    compare(constants::NFT_CMP_EQ, bytes)
}

fn masked_equals(mask: [u8; 4], bytes: [u8; 4]) -> Vec<u8> {
    let masking = [
        register(),
        number_attribute(2, REGISTER),
        number_attribute(3, 4),
        value(4, &mask),
        value(5, &[0; 4]),
    ];
    [expression("bitwise", &masking), equals(&bytes)].concat()
}

/// Reads `length` bytes of a header into the register.
fn load(header: i32, offset: u32, length: u32) -> Vec<u8> {
    numeric(
        "payload",
        &[(1, REGISTER), (2, header as u32), (3, offset), (4, length)],
    )
}

fn load_destination_port() -> Vec<u8> {
    load(constants::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
}

fn match_meta(key: i32, bytes: &[u8]) -> Vec<u8> {
    let load = numeric("meta", &[(1, REGISTER), (2, key as u32)]);
    [load, equals(bytes)].concat()
}

fn match_connection_bits(key: u32, mask: u32, bits: u32) -> Vec<u8> {
    [
        numeric("ct", &[(1, REGISTER), (2, key)]),
        masked_equals(mask.to_ne_bytes(), bits.to_ne_bytes()),
    ]
    .concat()
}

fn match_local_address(which: u32) -> Vec<u8> {
    [
        numeric("fib", &[(1, REGISTER), (2, FIB_ADDRESS_TYPE), (3, which)]),
        equals(&u32::from(constants::RTN_LOCAL).to_ne_bytes()),
    ]
    .concat()
}

fn verdict(attributes: &[Vec<u8>]) -> Vec<u8> {
    expression(
        "immediate",
        &[
            number_attribute(1, constants::NFT_REG_VERDICT as u32),
            nest(2, &[nest(DATA_VERDICT, attributes)]),
        ],
    )
}

/// `meta l4proto PROTOCOL`
pub(super) fn match_protocol(protocol: Protocol) -> Vec<u8> {
    match_meta(constants::NFT_META_L4PROTO, &[protocol.number()])
}

/// `PROTOCOL dport PORT`
pub fn match_port(protocol: Protocol, port: u16) -> Vec<u8> {
    [
        match_protocol(protocol),
        load_destination_port(),
        equals(&port.to_be_bytes()),
    ]
    .concat()
}

/// `th dport FIRST-LAST`
pub fn match_port_range(first: u16, last: u16) -> Vec<u8> {
    [
        load_destination_port(),
        compare(constants::NFT_CMP_GTE, &first.to_be_bytes()),
        compare(constants::NFT_CMP_LTE, &last.to_be_bytes()),
    ]
    .concat()
}

/// `ip daddr NET`
pub fn match_destination(net: Net) -> Vec<u8> {
    let mask = u32::MAX
        .checked_shl(32 - u32::from(net.prefix()))
        .unwrap_or(0);
    let first = net.last().to_bits() & mask;
    [
        load(constants::NFT_PAYLOAD_NETWORK_HEADER, DESTINATION_OFFSET, 4),
        masked_equals(mask.to_be_bytes(), first.to_be_bytes()),
    ]
    .concat()
}

/// `iif INDEX`
pub fn match_input_interface(interface: u32) -> Vec<u8> {
    match_meta(constants::NFT_META_IIF, &interface.to_ne_bytes())
}

/// `oif INDEX`
pub fn match_output_interface(interface: u32) -> Vec<u8> {
    match_meta(constants::NFT_META_OIF, &interface.to_ne_bytes())
}

/// `meta priority PRIORITY`
pub fn has_priority(priority: i32) -> Vec<u8> {
    match_meta(constants::NFT_META_PRIORITY, &priority.to_ne_bytes())
}

/// `fib saddr type local`
pub(super) fn has_local_source() -> Vec<u8> {
    match_local_address(FIB_OF_SOURCE)
}

/// `fib daddr type local`
pub(super) fn has_local_destination() -> Vec<u8> {
    match_local_address(FIB_OF_DESTINATION)
}

/// Matches a packet that has a local socket. The `socket` expression ends rule evaluation if there
/// is none.
pub(super) fn has_socket() -> Vec<u8> {
    numeric("socket", &[(1, SOCKET_TRANSPARENT), (2, REGISTER)])
}

/// `ct status & (confirmed | dnat) == 0`, which matches the first packet of a connection unless its
/// destination has been translated.
pub(super) fn opens_untranslated_connection() -> Vec<u8> {
    match_connection_bits(CT_STATUS, STATUS_CONFIRMED | STATUS_DNAT, 0)
}

/// `ct state new ct status dnat ct reply proto-src PORT`
pub(super) fn awaits_reply_from(port: u16) -> Vec<u8> {
    let reply_port = [
        register(),
        number_attribute(2, CT_SOURCE_PORT),
        attribute(3, &[CT_REPLY_DIRECTION]),
    ];
    [
        match_connection_bits(CT_STATE, STATE_NEW, STATE_NEW),
        match_connection_bits(CT_STATUS, STATUS_DNAT, STATUS_DNAT),
        expression("ct", &reply_port),
        equals(&port.to_be_bytes()),
    ]
    .concat()
}

/// `accept`
pub fn accept() -> Vec<u8> {
    verdict(&[number_attribute(1, constants::NF_ACCEPT as u32)])
}

/// `goto CHAIN`
pub(super) fn goto(chain: &str) -> Vec<u8> {
    verdict(&[
        number_attribute(1, constants::NFT_GOTO as u32),
        text_attribute(2, chain),
    ])
}

/// Discards a packet by sending it to a queue that has no reader. `drop` would make the sender's
/// `sendmsg` fail with `EPERM`. This uses the xtables target, which more kernels have than the
/// `queue` expression.
pub(super) fn discard_silently() -> Vec<u8> {
    let target = [
        text_attribute(1, "NFQUEUE"),
        number_attribute(2, 0),
        attribute(3, &UNUSED_QUEUE.to_ne_bytes()),
    ];
    expression("target", &target)
}

/// `meta priority set PRIORITY`
pub(super) fn set_priority(priority: i32) -> Vec<u8> {
    let key = constants::NFT_META_PRIORITY as u32;
    [
        store(REGISTER, &priority.to_ne_bytes()),
        numeric("meta", &[(2, key), (3, REGISTER)]),
    ]
    .concat()
}

/// `dup to 127.0.0.1 device lo`. The copy is untracked, and starts at the output hook.
pub(super) fn copy_to_loopback() -> Vec<u8> {
    [
        store(REGISTER, &Ipv4Addr::LOCALHOST.octets()),
        store(SECOND_REGISTER, &LOOPBACK.to_ne_bytes()),
        numeric("dup", &[(1, REGISTER), (2, SECOND_REGISTER)]),
    ]
    .concat()
}

/// `notrack`
pub(super) fn untrack() -> Vec<u8> {
    expression("notrack", &[])
}

/// `ct zone set 0`, which subjects an untracked packet to connection tracking again.
pub(super) fn track() -> Vec<u8> {
    [
        store(REGISTER, &0u16.to_ne_bytes()),
        numeric("ct", &[(2, CT_ZONE), (4, REGISTER)]),
    ]
    .concat()
}

/// `dnat to ADDRESS:PORT`, or `dnat to :PORT`
pub(super) fn translate_destination(address: Option<Ipv4Addr>, port: u16) -> Vec<u8> {
    let mut expressions = store(REGISTER, &port.to_be_bytes());
    let family = constants::NFPROTO_IPV4 as u32;
    let mut attributes = vec![(1, NAT_DESTINATION), (2, family), (5, REGISTER)];
    if let Some(address) = address {
        expressions.extend(store(SECOND_REGISTER, &address.octets()));
        attributes.push((3, SECOND_REGISTER));
    }
    [expressions, numeric("nat", &attributes)].concat()
}
