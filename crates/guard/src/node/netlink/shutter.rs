//! The shutter: a table that blocks all guarded traffic while the real rules are missing.
//!
//! The table is created over netlink, because starting `nft` would leave the LAN reachable for too
//! long. The transaction that restores the real rules deletes it.

use std::io::ErrorKind;

use anyhow::{Context, Result};

use agentguard_plan::render::nft::SHUTTER_TABLE;
use agentguard_pve::id::Vmid;
use agentguard_sys::netlink::{
    Attributes, CREATE, GET, Message, NetlinkProtocol, NetlinkSocket, SocketBuffer, attribute,
    constants, nest, number_attribute, text_attribute,
};

use super::nftables::{
    CHAIN_HOOK, CHAIN_NAME, DATA_VALUE, RULE_CHAIN, RULE_EXPRESSIONS, TableFamily, expression,
    kind, transact_if,
};

/// The attribute number of both `NFTA_GEN_ID` and `NFNL_BATCH_GENID`.
const GENERATION: u16 = 1;
const DATA_VERDICT: u16 = 2;
const PRIORITY: i32 = -300;

/// The ruleset's generation id, which changes with every nftables transaction.
#[derive(Clone, Copy)]
pub struct Generation([u8; 4]);

/// A netlink socket for querying and closing the shutter.
pub struct Shutter(NetlinkSocket);

fn body(attributes: &[Vec<u8>]) -> Vec<u8> {
    [
        vec![TableFamily::Bridge as u8, 0, 0, 0],
        text_attribute(1, SHUTTER_TABLE),
        attributes.concat(),
    ]
    .concat()
}

fn create(message: i32, attributes: &[Vec<u8>]) -> Message {
    Message {
        kind: kind(message),
        flags: CREATE,
        body: body(attributes),
    }
}

/// `iifname "vethVMIDi*" drop`, or the same with `oifname`.
fn rule(interface: i32, vmid: Vmid) -> Vec<u8> {
    let register = number_attribute(1, constants::NFT_REG_1 as u32);
    let name = nest(
        3,
        &[attribute(DATA_VALUE, format!("veth{vmid}i").as_bytes())],
    );
    let drop = nest(
        2,
        &[nest(
            DATA_VERDICT,
            &[number_attribute(1, constants::NF_DROP as u32)],
        )],
    );
    let steps = [
        expression(
            "meta",
            &[register.clone(), number_attribute(2, interface as u32)],
        ),
        expression(
            "cmp",
            &[
                register,
                number_attribute(2, constants::NFT_CMP_EQ as u32),
                name,
            ],
        ),
        expression(
            "immediate",
            &[number_attribute(1, constants::NFT_REG_VERDICT as u32), drop],
        ),
    ];
    nest(RULE_EXPRESSIONS, &steps)
}

impl Shutter {
    pub fn open() -> Result<Self> {
        let socket = NetlinkSocket::open(NetlinkProtocol::Netfilter)
            .context("cannot open an nftables netlink socket")?;
        // The whole transaction must fit in the send buffer.
        let _ = socket.set_buffer_size(SocketBuffer::Send, 4 << 20);
        Ok(Self(socket))
    }

    pub fn generation(&mut self) -> Result<Generation> {
        let answer = self
            .0
            .request(kind(constants::NFT_MSG_GETGEN), GET, vec![0; 4])?;
        let number = answer
            .first()
            .and_then(|body| Attributes::after(4, body).array(GENERATION));
        number
            .map(Generation)
            .context("the kernel did not report the ruleset generation")
    }

    pub fn is_closed(&mut self) -> Result<bool> {
        match self
            .0
            .request(kind(constants::NFT_MSG_GETTABLE), GET, body(&[]))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            answer => answer
                .map(|_| true)
                .context("cannot read the kernel's rules"),
        }
    }

    /// Blocks the containers' traffic. Does nothing if the ruleset has changed since `seen`,
    /// because the real rules may have been restored.
    pub fn close(&mut self, seen: Generation, vmids: &[Vmid]) -> Result<()> {
        let mut changes = vec![create(constants::NFT_MSG_NEWTABLE, &[])];
        for (chain, hook, interface) in [
            (
                "from_guest",
                constants::NF_BR_PRE_ROUTING,
                constants::NFT_META_IIFNAME,
            ),
            (
                "to_guest",
                constants::NF_BR_POST_ROUTING,
                constants::NFT_META_OIFNAME,
            ),
        ] {
            let hook = nest(
                CHAIN_HOOK,
                &[
                    number_attribute(1, hook as u32),
                    number_attribute(2, PRIORITY as u32),
                ],
            );
            changes.push(create(
                constants::NFT_MSG_NEWCHAIN,
                &[text_attribute(CHAIN_NAME, chain), hook],
            ));
            for &vmid in vmids {
                changes.push(create(
                    constants::NFT_MSG_NEWRULE,
                    &[text_attribute(RULE_CHAIN, chain), rule(interface, vmid)],
                ));
            }
        }
        match transact_if(&mut self.0, &attribute(GENERATION, &seen.0), changes) {
            Err(error) if error.raw_os_error() == Some(constants::ERESTART) => Ok(()),
            outcome => outcome.context("the kernel refused the rules"),
        }
    }
}
