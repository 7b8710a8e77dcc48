//! Publishes this node's networks and quarantines to the cluster, and detects changes published by
//! other nodes.

pub(crate) mod publish;

use anyhow::{Result, ensure};

use agentguard_guard::node::container::quarantine_flag;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_guard::node::proxmox::peers::{self, Cluster};
use agentguard_guard::node::proxmox::{networks, pmxcfs};
use agentguard_guard::reconcile::record_quarantine;
use agentguard_plan::model::cluster::{ClusterNetworks, MAX_PUBLISHED, PublishedNetworks};

use crate::rate_limited_log::RateLimitedLog;

#[derive(Default)]
pub struct ClusterWatch {
    /// This node's networks. Cached until the network changes, because routing tables can be large.
    published: Option<PublishedNetworks>,
    seen: Option<(Cluster, ClusterNetworks)>,
    error_log: RateLimitedLog,
}

impl ClusterWatch {
    pub fn invalidate_published_networks(&mut self) {
        self.published = None;
    }

    fn publish(&mut self, node: &str) -> Result<()> {
        if let Some(published) = &self.published {
            return networks::publish(node, published);
        }
        let mut network = Rtnetlink::open()?;
        let (published, left_out) = publish::of_node(&network.addresses()?, &network.routes()?);
        networks::publish(node, self.published.insert(published))?;
        ensure!(
            left_out == 0,
            "{left_out} public addresses are beyond the limit of {MAX_PUBLISHED}; \
             add their networks with: agentguard set defaults --deny NET"
        );
        Ok(())
    }

    /// Writes pending quarantines into the containers' marks. A quarantine flag is local to this
    /// node, so the mark must be updated before the container migrates.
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
                self.error_log.log_err(
                    &format!("record the quarantine of CT {vmid}"),
                    record_quarantine(vmid),
                );
            } else {
                // The container was destroyed, or is on another node, where it may be released.
                let what = format!("remove the quarantine flag of CT {vmid}");
                self.error_log
                    .log_err(&what, quarantine_flag::clear_all(vmid));
            }
        }
        Ok(())
    }

    /// Publishes this node's state and reads that of the other nodes. Returns true if the set of
    /// local networks may have changed.
    pub fn exchange(&mut self) -> Result<bool> {
        let node = pmxcfs::node_name()?;
        self.record_quarantines(&node)?;
        let cluster = peers::cluster(&node)?;
        if !cluster.other_nodes.is_empty() {
            let outcome = self.publish(&node);
            self.error_log.log_err(
                "publish all of this node's networks to the cluster",
                outcome,
            );
        }
        let networks = networks::read(&cluster)?;
        let now = Some((cluster, networks));
        let has_changed = self.seen != now;
        self.seen = now;
        Ok(has_changed)
    }
}
