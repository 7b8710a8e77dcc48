//! Finds out who the admins are, and how they reach the node.

use anyhow::Result;
use ipnetwork::IpNetwork;

use agentguard_plan::judge::denials::Protected;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::lockout::{self, Admin};

use crate::node::host::sessions::{self, Sockets};
use crate::node::netlink::route::Rtnetlink;

pub struct AdminAccess {
    pub who: lockout::Admins,
    pub ssh_ports: Vec<u16>,
}

impl AdminAccess {
    /// `named` if there are any, else the policy's, else those logged in.
    pub fn discover(node: &Node, named: &[IpNetwork]) -> Result<Self> {
        let sockets = Sockets::read();
        let mut network = Rtnetlink::open()?;
        // Replies leave the way that requests come in, on all but the oddest networks.
        let mut locate = |address: IpNetwork, destination| Admin {
            address,
            interface: network.path_to(address.ip()).map(|path| path.interface),
            destination,
        };
        let configured = if named.is_empty() {
            &node.policy.admins
        } else {
            named
        };
        let who = if configured.is_empty() {
            let sessions = sessions::logged_in(&sockets, &node.around)?;
            let admins: Vec<_> = sessions
                .into_iter()
                .map(|session| locate(session.from.into(), session.to))
                .collect();
            if admins.is_empty() {
                lockout::Admins::Nobody
            } else {
                lockout::Admins::LoggedIn(admins)
            }
        } else {
            lockout::Admins::Configured(
                configured
                    .iter()
                    .map(|&address| locate(address, None))
                    .collect(),
            )
        };
        Ok(Self {
            who,
            ssh_ports: sockets.ssh_ports(),
        })
    }

    /// The same people as another node sees them, which is on an interface and an address not known here.
    pub fn elsewhere(&self) -> lockout::Admins {
        let admins = self
            .list()
            .iter()
            .map(|admin| admin.address.into())
            .collect();
        match self.who {
            lockout::Admins::Configured(_) => lockout::Admins::Configured(admins),
            _ => lockout::Admins::LoggedIn(admins),
        }
    }

    pub fn list(&self) -> &[Admin] {
        match &self.who {
            lockout::Admins::Configured(admins) | lockout::Admins::LoggedIn(admins) => admins,
            lockout::Admins::Nobody => &[],
        }
    }
}

/// The machines and ports that the log must not suggest opening.
pub fn protected(node: &Node) -> Result<Protected> {
    let sockets = Sockets::read();
    let logged_in = sessions::logged_in(&sockets, &node.around)?
        .into_iter()
        .map(|session| session.from);
    // A whole network in `admins` says nothing about any one host in it.
    let named = node
        .policy
        .admins
        .iter()
        .filter(|admin| admin.is_ipv4() && admin.prefix() == 32);
    Ok(Protected {
        admins: logged_in.chain(named.map(IpNetwork::ip)).collect(),
        nodes: node.around.node_addresses().collect(),
        ssh_ports: sockets.ssh_ports(),
    })
}
