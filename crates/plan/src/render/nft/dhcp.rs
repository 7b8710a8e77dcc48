//! Renders the DHCP chains of one NIC.

use super::builder::Builder;
use super::matches::{FROM, hex};
use super::names::{GuestSet, Notice};
use crate::model::plan::NicPlan;

/// The names of a NIC's DHCP request chain, reply chain and set of servers.
pub struct DhcpChains {
    pub request_chain: String,
    pub reply_chain: String,
    pub servers: String,
}

impl Builder<'_> {
    /// Adds the DHCP chains and sets. The rules learn the container's address from the server's
    /// reply, never from the container.
    pub fn lease(&mut self, nic: &NicPlan, forged: &str) -> DhcpChains {
        let lease = self.set(GuestSet::Lease(nic.index));
        let servers = self.set(GuestSet::DhcpServer(nic.index));
        let chaddr = format!("@th,288,48 0x{}", hex(nic.mac));
        // Match an unfragmented, unrelayed Ethernet BOOTREQUEST for the NIC's own MAC address.
        let request = format!(
            "ip frag-off & 0x3fff == 0 udp sport 68 udp dport 67 @th,64,24 0x10106 @th,256,32 0 {chaddr}"
        );
        // ciaddr must be empty or a leased address. The rate limit stops the container from quickly
        // draining the server's pool.
        let ask = [
            format!("@th,160,32 != 0 @th,160,32 != @{lease} goto {forged}"),
            format!("{request} limit rate 12/minute burst 30 packets accept"),
            format!("goto {forged}"),
        ];
        let mut answer = vec![
            // Some kernels read ports from the payload of a non-initial fragment, which a
            // neighbouring guest could send.
            "ip frag-off & 0x1fff != 0 return".into(),
            format!("{}return", FROM.on_internet(self.plan)),
            format!("{} return", chaddr.replacen(' ', " != ", 1)),
        ];
        let never = [0].into_iter().chain(
            self.plan
                .never_leased
                .iter()
                .map(|address| address.to_bits()),
        );
        answer.extend(never.map(|address| format!("@th,192,32 {address:#x} accept")));
        answer.extend([
            format!("@th,64,8 2 add @{lease} {{ @th,192,32 }}"),
            format!("@th,64,8 2 add @{servers} {{ ip saddr }}"),
            // The router and the resolvers are DHCP options, which rules cannot parse, so pass the
            // reply to the service.
            format!(
                "@th,64,8 2 limit rate 1/second burst 20 packets {}",
                Notice::Lease(self.plan.vmid, nic.index).statement()
            ),
            "accept".into(),
        ]);
        let index = nic.index;
        DhcpChains {
            request_chain: self.chain(&format!("{index}_ask"), ask),
            reply_chain: self.chain(&format!("{index}_answer"), answer),
            servers,
        }
    }
}
