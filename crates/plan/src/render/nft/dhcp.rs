//! The chains for the DHCP of one NIC.

use super::builder::Builder;
use super::matches::{FROM, hex};
use super::names::{GuestSet, Notice};
use crate::model::plan::NicPlan;

/// Its two chains, and its set of servers.
pub struct Lease {
    pub ask: String,
    pub answer: String,
    pub servers: String,
}

impl Builder<'_> {
    /// The rules learn the container's address from the server's reply, and never from the container.
    pub fn lease(&mut self, nic: &NicPlan, forged: &str) -> Lease {
        let lease = self.set(GuestSet::Lease(nic.index));
        let servers = self.set(GuestSet::DhcpServer(nic.index));
        let chaddr = format!("@th,288,48 0x{}", hex(nic.mac));
        // A whole BOOTREQUEST for Ethernet, through no relay, for its own MAC address.
        let request = format!(
            "ip frag-off & 0x3fff == 0 udp sport 68 udp dport 67 @th,64,24 0x10106 @th,256,32 0 {chaddr}"
        );
        // ciaddr is empty or its own. The limit keeps it from draining the server's pool quickly.
        let ask = [
            format!("@th,160,32 != 0 @th,160,32 != @{lease} goto {forged}"),
            format!("{request} limit rate 12/minute burst 30 packets accept"),
            format!("goto {forged}"),
        ];
        let mut answer = vec![
            // Some kernels read ports from the data of a later fragment, which a neighbouring guest may send.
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
            // No rule can read the router and the resolvers, which are options. The service does.
            format!(
                "@th,64,8 2 limit rate 1/second burst 20 packets {}",
                Notice::Lease(self.plan.vmid, nic.index).statement()
            ),
            "accept".into(),
        ]);
        let index = nic.index;
        Lease {
            ask: self.chain(&format!("{index}_ask"), ask),
            answer: self.chain(&format!("{index}_answer"), answer),
            servers,
        }
    }
}
