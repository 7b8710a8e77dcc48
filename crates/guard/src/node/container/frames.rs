//! Sends raw Ethernet frames from a container's network namespace, without involving the guest.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use agentguard_plan::model::facts::Link;
use agentguard_plan::render::nft::{Dropped, PROOF_ETHERTYPE};
use agentguard_pve::id::Mac;
use agentguard_sys::packet_socket::PacketSocket;

use super::lxc::Init;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::Rtnetlink;
use crate::node::netlink::set_key::SetKey;

const MIN_FRAME_SIZE: usize = 60;
/// How long to keep sending the test frame. A bridge port forwards only after the kernel has
/// detected its carrier, which can take a second.
const TEST_FRAME_TIMEOUT: Duration = Duration::from_secs(5);

/// A packet socket on the container's end of a veth.
pub struct PeerSocket(PacketSocket);

impl PeerSocket {
    /// Opens a socket on the peer of `veth`, in the container's network namespace.
    pub fn open(init: Init, veth: &Link) -> Result<Self> {
        init.in_network_namespace(|| {
            PacketSocket::open(veth.peer.unwrap_or_default())?
                .map(Self)
                .with_context(|| format!("the other end of {} is not in the container", veth.name))
        })
    }

    pub fn send(&self, to: [u8; 6], from: Mac, ethertype: u16, payload: &[u8]) -> io::Result<()> {
        let mut frame = [&to, &from.octets(), &ethertype.to_be_bytes()[..], payload].concat();
        frame.resize(frame.len().max(MIN_FRAME_SIZE), 0);
        self.0.send(&frame)
    }
}

/// Sends a test frame from a container whose init has not run yet, and verifies that the rules drop
/// it.
///
/// The frame is addressed to its sender, so a bridge would not forward it even without the rules.
pub fn verify_filter(init: Init, veth: &Link, mac: Mac) -> Result<()> {
    let wire = PeerSocket::open(init, veth)?;
    let mut links = init.in_network_namespace(Rtnetlink::open)?;
    let mut nftables = Nftables::open()?;
    let inside = links
        .link_at(veth.peer.unwrap_or_default())?
        .context("the container's interface is gone")?;
    let mut dropped = || {
        let element =
            nftables.filter_element(Dropped::Proof.set(), &SetKey::interface(&veth.name))?;
        anyhow::Ok(element.map_or(0, |element| element.packets))
    };
    let before = dropped()?;
    let started = Instant::now();
    links.set_up(&inside, true)?;
    loop {
        // Until the carrier is up, the send fails or the frame is lost.
        let _ = wire.send(mac.octets(), mac, PROOF_ETHERTYPE, &[]);
        if dropped()? > before {
            return links.set_up(&inside, inside.up);
        }
        if started.elapsed() > TEST_FRAME_TIMEOUT {
            bail!(
                "a test frame from inside did not reach the filter on {}",
                veth.name
            );
        }
        std::thread::sleep(Duration::from_micros(500) + started.elapsed() / 10);
    }
}
