//! Building blocks for the NAT tables that agentguard creates inside a container.
//!
//! Each table is owned by the socket that created it, so the guest's `nft flush ruleset` skips it,
//! and it is deleted when the owning process exits. `nft` cannot create such a table, because it
//! exits immediately. The tables are only a convenience: the filter outside the container enforces
//! the policy.

use agentguard_plan::model::net::{Net, Protocol};
use agentguard_sys::netlink::{
    Message, attribute, constants, nest, number_attribute, text_attribute,
};

use super::nftables::{
    CHAIN_HOOK, CHAIN_NAME, DATA_VALUE, RULE_CHAIN, RULE_EXPRESSIONS, TABLE_FLAGS, TableFamily,
    change_in, expression,
};

pub const OUTPUT: &str = "output";
/// The chain for traffic from nested containers.
pub const NESTED: &str = "prerouting";
const FIB_INTERFACE: u32 = 1;
/// The offset of the destination address in the IPv4 header.
const DESTINATION_OFFSET: u32 = 16;
const DATA_VERDICT: u16 = 2;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_DESTINATION: u32 = 2;
const SOCKET_TRANSPARENT: u32 = 0;
const OWNER: u32 = 2;
const CHAIN_TYPE: u16 = 7;
const REGISTER: u32 = constants::NFT_REG_1 as u32;
/// The chain priority, which precedes the guest's own NAT rules, such as Docker's.
const PRIORITY: i32 = -150;

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nest(kind, &[attribute(DATA_VALUE, bytes)])
}

fn register() -> Vec<u8> {
    number_attribute(1, REGISTER)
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

/// Reads `length` bytes of a header into the register.
fn load(header: i32, offset: u32, length: u32) -> Vec<u8> {
    let field = [(2, header as u32), (3, offset), (4, length)];
    let field = field
        .map(|(kind, number)| number_attribute(kind, number))
        .concat();
    expression("payload", &[register(), field])
}

fn load_destination_port() -> Vec<u8> {
    load(constants::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
}

/// `PROTOCOL dport FROM redirect to :PORT`
pub fn redirect(protocol: Protocol, from: u16, port: u16) -> Vec<u8> {
    [
        expression(
            "meta",
            &[
                register(),
                number_attribute(2, constants::NFT_META_L4PROTO as u32),
            ],
        ),
        equals(&[protocol.number()]),
        load_destination_port(),
        equals(&from.to_be_bytes()),
        expression("immediate", &[register(), value(2, &port.to_be_bytes())]),
        expression("redir", &[register()]),
    ]
    .concat()
}

/// `fib daddr type local`
pub fn is_local() -> Vec<u8> {
    let attributes = [
        register(),
        number_attribute(2, FIB_ADDRESS_TYPE),
        number_attribute(3, FIB_OF_DESTINATION),
    ];
    [
        expression("fib", &attributes),
        equals(&u32::from(constants::RTN_LOCAL).to_ne_bytes()),
    ]
    .concat()
}

/// Matches a packet that has a local socket. The `socket` expression ends rule evaluation if there
/// is none.
pub fn has_socket() -> Vec<u8> {
    expression(
        "socket",
        &[
            number_attribute(1, SOCKET_TRANSPARENT),
            number_attribute(2, REGISTER),
        ],
    )
}

pub fn accept() -> Vec<u8> {
    let verdict = nest(
        DATA_VERDICT,
        &[number_attribute(1, constants::NF_ACCEPT as u32)],
    );
    expression(
        "immediate",
        &[
            number_attribute(1, constants::NFT_REG_VERDICT as u32),
            nest(2, &[verdict]),
        ],
    )
}

/// `ip daddr NET`
pub fn match_destination(net: Net) -> Vec<u8> {
    let mask = u32::MAX
        .checked_shl(32 - u32::from(net.prefix()))
        .unwrap_or(0);
    let masking = [
        register(),
        number_attribute(2, REGISTER),
        number_attribute(3, 4),
        value(4, &mask.to_be_bytes()),
        value(5, &[0; 4]),
    ];
    let first = net.last().to_bits() & mask;
    [
        load(constants::NFT_PAYLOAD_NETWORK_HEADER, DESTINATION_OFFSET, 4),
        expression("bitwise", &masking),
        equals(&first.to_be_bytes()),
    ]
    .concat()
}

/// `tcp dport FIRST-LAST`
pub fn match_port_range(first: u16, last: u16) -> Vec<u8> {
    [
        load_destination_port(),
        compare(constants::NFT_CMP_GTE, &first.to_be_bytes()),
        compare(constants::NFT_CMP_LTE, &last.to_be_bytes()),
    ]
    .concat()
}

/// `iif INDEX`
pub fn match_input_interface(interface: u32) -> Vec<u8> {
    [
        expression(
            "meta",
            &[
                register(),
                number_attribute(2, constants::NFT_META_IIF as u32),
            ],
        ),
        equals(&interface.to_ne_bytes()),
    ]
    .concat()
}

/// `meta priority PRIORITY`
pub fn has_priority(priority: i32) -> Vec<u8> {
    [
        expression(
            "meta",
            &[
                register(),
                number_attribute(2, constants::NFT_META_PRIORITY as u32),
            ],
        ),
        equals(&priority.to_ne_bytes()),
    ]
    .concat()
}

/// `oif INDEX`, or before routing `fib daddr oif INDEX`
pub fn match_output_interface(chain: &str, interface: u32) -> Vec<u8> {
    let load = if chain == OUTPUT {
        expression(
            "meta",
            &[
                register(),
                number_attribute(2, constants::NFT_META_OIF as u32),
            ],
        )
    } else {
        expression(
            "fib",
            &[
                register(),
                number_attribute(2, FIB_INTERFACE),
                number_attribute(3, FIB_OF_DESTINATION),
            ],
        )
    };
    [load, equals(&interface.to_ne_bytes())].concat()
}

/// Builds the messages that create the table and its two chains.
pub fn new_table(table: &str) -> Vec<Message> {
    let mut changes = vec![change_in(
        table,
        constants::NFT_MSG_NEWTABLE,
        TableFamily::Ip,
        &[number_attribute(TABLE_FLAGS, OWNER)],
    )];
    for (chain, hook) in [
        (OUTPUT, constants::NF_INET_LOCAL_OUT),
        (NESTED, constants::NF_INET_PRE_ROUTING),
    ] {
        let hook = nest(
            CHAIN_HOOK,
            &[
                number_attribute(1, hook as u32),
                number_attribute(2, PRIORITY as u32),
            ],
        );
        let attributes = [
            text_attribute(CHAIN_NAME, chain),
            hook,
            text_attribute(CHAIN_TYPE, "nat"),
        ];
        changes.push(change_in(
            table,
            constants::NFT_MSG_NEWCHAIN,
            TableFamily::Ip,
            &attributes,
        ));
    }
    changes
}

pub fn flush(table: &str, chain: &str) -> Message {
    change_in(
        table,
        constants::NFT_MSG_DELRULE,
        TableFamily::Ip,
        &[text_attribute(RULE_CHAIN, chain)],
    )
}

/// Builds the message that inserts a rule at the top of the chain.
pub fn insert(table: &str, chain: &str, expressions: &[Vec<u8>]) -> Message {
    let attributes = [
        text_attribute(RULE_CHAIN, chain),
        nest(RULE_EXPRESSIONS, expressions),
    ];
    change_in(
        table,
        constants::NFT_MSG_NEWRULE,
        TableFamily::Ip,
        &attributes,
    )
}
