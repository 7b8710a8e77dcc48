//! Determines the admins' addresses, and how they connect to the node.

use anyhow::Result;
use ipnetwork::IpNetwork;

use agentguard_plan::judge::denials::ProtectedHosts;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::lockout::{self, Admin};

use crate::node::host::sessions::{self, TcpSockets};
use crate::node::netlink::route::Rtnetlink;

/// The admins who must not be locked out, and the node's SSH ports.
pub struct AdminAccess {
    pub admins: lockout::Admins,
    pub ssh_ports: Vec<u16>,
}

impl AdminAccess {
    /// Discovers the admins. Uses `named` if it is not empty, otherwise the policy's `admins`,
    /// otherwise the sessions that are currently logged in.
    pub fn discover(node: &Node, named: &[IpNetwork]) -> Result<Self> {
        let sockets = TcpSockets::read();
        let mut network = Rtnetlink::open()?;
        // Assume symmetric routing: requests arrive on the interface through which replies leave.
        let mut locate = |address: IpNetwork, destination| Admin {
            address,
            interface: network.route_to(address.ip()).map(|path| path.interface),
            destination,
        };
        let configured = if named.is_empty() {
            &node.policy.admins
        } else {
            named
        };
        let who = if configured.is_empty() {
            let sessions = sessions::logged_in(&sockets, &node.environment)?;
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
            admins: who,
            ssh_ports: sockets.ssh_ports(),
        })
    }

    /// Returns the same admins for checking another node, where their interface and destination
    /// address are unknown.
    pub fn for_other_node(&self) -> lockout::Admins {
        let admins = self
            .list()
            .iter()
            .map(|admin| admin.address.into())
            .collect();
        match self.admins {
            lockout::Admins::Configured(_) => lockout::Admins::Configured(admins),
            _ => lockout::Admins::LoggedIn(admins),
        }
    }

    pub fn list(&self) -> &[Admin] {
        match &self.admins {
            lockout::Admins::Configured(admins) | lockout::Admins::LoggedIn(admins) => admins,
            lockout::Admins::Nobody => &[],
        }
    }
}

/// Returns the hosts and ports that the log must never suggest allowing.
pub fn protected(node: &Node) -> Result<ProtectedHosts> {
    let sockets = TcpSockets::read();
    let logged_in = sessions::logged_in(&sockets, &node.environment)?
        .into_iter()
        .map(|session| session.from);
    // Use only single addresses, because a network in `admins` does not identify an admin's host.
    let named = node
        .policy
        .admins
        .iter()
        .filter(|admin| admin.is_ipv4() && admin.prefix() == 32);
    Ok(ProtectedHosts {
        admins: logged_in.chain(named.map(IpNetwork::ip)).collect(),
        nodes: node.environment.node_addresses().collect(),
        ssh_ports: sockets.ssh_ports(),
    })
}
