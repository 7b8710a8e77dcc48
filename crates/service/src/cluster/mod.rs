//! Tells the cluster what only this node knows, and notices what the other nodes tell.

pub mod publish;

use anyhow::{Result, ensure};

use agentguard_guard::node::container::quarantine_flag;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_guard::node::proxmox::peers::{self, Cluster};
use agentguard_guard::node::proxmox::{networks, pmxcfs};
use agentguard_guard::reconcile::record_quarantine;
use agentguard_plan::model::cluster::{ClusterNetworks, MAX_PUBLISHED, Published};

use crate::rate_limited_log::Complaints;

#[derive(Default)]
pub struct ClusterWatch {
    /// Kept until the node's network changes, because a router's tables are long.
    own: Option<Published>,
    seen: Option<(Cluster, ClusterNetworks)>,
    complaints: Complaints,
}

impl ClusterWatch {
    pub fn forget_own_networks(&mut self) {
        self.own = None;
    }

    fn publish(&mut self, node: &str) -> Result<()> {
        if let Some(own) = &self.own {
            return networks::publish(node, own);
        }
        let mut network = Rtnetlink::open()?;
        let (own, left_out) = publish::of_node(&network.addresses()?, &network.routes()?);
        networks::publish(node, self.own.insert(own))?;
        ensure!(
            left_out == 0,
            "{left_out} public addresses are beyond the limit of {MAX_PUBLISHED}; \
             add their networks with: agentguard set defaults --deny NET"
        );
        Ok(())
    }

    /// A flag stays on this node, so the container must not leave before its mark has the quarantine.
    fn record_quarantines(&mut self, node: &str) -> Result<()> {
        let flagged = quarantine_flag::flagged();
        if flagged.is_empty() || !pmxcfs::has_quorum() {
            return Ok(());
        }
        let guests = pmxcfs::guests()?;
        for vmid in flagged {
            if guests
                .get(&vmid)
                .is_some_and(|guest| guest.node == node && guest.kind == "lxc")
            {
                self.complaints.about(
                    &format!("record the quarantine of CT {vmid}"),
                    record_quarantine(vmid),
                );
            }
        }
        Ok(())
    }

    /// True if what counts as local may have changed.
    pub fn exchange(&mut self) -> Result<bool> {
        let node = pmxcfs::node_name()?;
        self.record_quarantines(&node)?;
        let cluster = peers::cluster(&node)?;
        if !cluster.other_nodes.is_empty() {
            let outcome = self.publish(&node);
            self.complaints
                .about("tell the other nodes all of this node's networks", outcome);
        }
        let networks = networks::read(&cluster)?;
        let now = Some((cluster, networks));
        let has_changed = self.seen != now;
        self.seen = now;
        Ok(has_changed)
    }
}
