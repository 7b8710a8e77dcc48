//! The facts and the remaining effects of the node in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use agentguard_guard::node::container::lxc::Init;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::{Container, Node, StartFacts};
use agentguard_plan::judge::free_space::SpaceShortage;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::facts::InitProcess;
use agentguard_plan::model::learned::LearnedAddress;
use agentguard_plan::model::mark::Mark;
use agentguard_plan::model::net::Protocol;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::secret::Secrets;
use agentguard_plan::policy::PolicyHistory;
use agentguard_plan::policy::{AccessEntry, EffectivePolicy, Policy, TrackedPolicy};
use agentguard_plan::testing::facts;
use agentguard_pve::cluster::VmListEntry;
use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::ha::HaResource;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::{IdRange, Nic};
use agentguard_pve::replication::ReplicationJob;
use agentguard_pve::storage::Storages;
use agentguard_sys::clock;

use super::FakeNode;
use crate::explain::network_state::NetworkState;
use crate::platform::{
    Containment, FactSource, HaManager, Journal, KernelState, Platform, PolicyStore, Reachability,
    Volumes,
};

impl Platform for FakeNode {}

impl FactSource for FakeNode {
    fn node(&self) -> Result<Node> {
        Ok(facts::node(&self.state().policy))
    }

    fn node_name(&self) -> Result<String> {
        Ok(self.node()?.name)
    }

    fn storages(&self) -> Result<Storages> {
        Ok(self.node()?.storages)
    }

    fn guests(&self) -> Result<BTreeMap<Vmid, VmListEntry>> {
        let node = self.node_name()?;
        let entry = |vmid: &Vmid| {
            (
                *vmid,
                VmListEntry {
                    node: node.clone(),
                    kind: "lxc".into(),
                    version: 1,
                },
            )
        };
        Ok(self.state().configs.keys().map(entry).collect())
    }

    fn all_configs(&self) -> Result<Vec<(Vmid, Config)>> {
        Ok(self.state().configs.clone().into_iter().collect())
    }

    fn container(&self, vmid: Vmid) -> Result<Container> {
        let state = self.state();
        let firewall = state.firewalls.get(&vmid).cloned();
        let mut container = Container {
            vmid,
            config: state
                .configs
                .get(&vmid)
                .context("no such container")?
                .clone(),
            mark: Mark::find(firewall.as_deref().unwrap_or_default()),
            firewall,
            spare_id: ContainerId::new(vmid, 99),
            ..facts::container("", "")
        };
        container.is_quarantined = container
            .readable_mark()
            .is_some_and(|mark| mark.quarantined)
            || (container.is_guarded() && state.quarantine_flags.contains(&vmid));
        Ok(container)
    }

    fn start_facts(&self, _: &Node, _: &Container) -> StartFacts {
        facts::start_facts()
    }

    fn script_exists(&self, _: &Node, volume: &str) -> bool {
        volume != "local:snippets/missing"
    }

    fn secrets(&self) -> Result<Secrets> {
        Ok(Secrets::default())
    }

    fn require_quorum(&self) -> Result<()> {
        ensure!(!self.state().lacks_quorum, "no quorum");
        Ok(())
    }

    fn is_running(&self, vmid: Vmid) -> bool {
        self.state().running.contains(&vmid)
    }
}

impl PolicyStore for FakeNode {
    fn policy(&self) -> Policy {
        Policy::parse(self.state().policy.as_bytes())
    }

    fn policy_file(&self) -> Result<Option<Vec<u8>>> {
        Ok(Some(self.state().policy.clone().into()))
    }

    fn tracked_policy(&self) -> Result<TrackedPolicy> {
        Ok(TrackedPolicy::new(
            self.policy_file()?,
            &PolicyHistory::default(),
        ))
    }

    fn update_policy(
        &self,
        change: impl Fn(&TrackedPolicy) -> Result<TrackedPolicy>,
    ) -> Result<()> {
        let new = change(&self.tracked_policy()?)?;
        self.call("write policy")?;
        self.state().policy = String::from_utf8(new.bytes().into())?;
        Ok(())
    }

    fn record_policy_history(&self) -> Result<()> {
        self.call("record policy history")
    }
}

impl Journal for FakeNode {
    fn claim_log(&self, _: &Identity) {}

    fn log(&self, _: Vmid, _: EventKind, text: &str) {
        self.state().journal.push(text.into());
    }
}

impl HaManager for FakeNode {
    fn ha_resource(&self, vmid: Vmid) -> Result<Option<HaResource>> {
        Ok(self.state().ha.get(&vmid).cloned())
    }

    fn ha_stop(&self, vmid: Vmid) -> Result<HaResource> {
        self.call("ha stop")?;
        self.state().running.remove(&vmid);
        self.ha_resource(vmid)?.context("not managed by HA")
    }

    fn ha_start(&self, vmid: Vmid) -> Result<HaResource> {
        self.call("ha start")?;
        self.state().running.insert(vmid);
        self.ha_resource(vmid)?.context("not managed by HA")
    }

    fn ha_request_start(&self, _: Vmid) -> Result<()> {
        self.call("ha request start")
    }
}

impl Volumes for FakeNode {
    fn zfs_snapshots(&self, _: &ConfigSection, _: &Storages) -> Result<Vec<Vec<String>>> {
        Ok(vec![self.state().zfs_snapshots.clone()])
    }

    fn replication_jobs(&self, _: Vmid) -> Result<Vec<ReplicationJob>> {
        Ok(Vec::new())
    }

    fn await_replication(&self, _: Vmid, _: Duration) -> Result<bool> {
        Ok(!self.state().is_replicating)
    }

    fn reclaim_space(
        &self,
        _: &Config,
        _: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Option<SpaceShortage>> {
        Ok(None)
    }
}

impl KernelState for FakeNode {
    fn has_rules(&self, _: Vmid) -> bool {
        false
    }

    fn is_plan_loaded(&self, _: &NetworkPlan) -> Result<bool> {
        Ok(false)
    }

    fn inspect_init(&self, _: Vmid, _: Init) -> Result<InitProcess> {
        let ids =
            ["u 0 100000 65536", "g 0 100000 65536"].map(|map| IdRange::from_idmap(map).unwrap());
        Ok(InitProcess {
            ids: ids.into(),
            ..InitProcess::default()
        })
    }

    fn listening_ports(&self, _: Init) -> BTreeSet<(Protocol, u16)> {
        BTreeSet::new()
    }

    fn await_leases(&self, _: &NetworkPlan, _: Init, _: Duration) -> Result<bool> {
        Ok(true)
    }

    fn nat_needs_conntrack_zone(&self) -> bool {
        false
    }
}

impl Reachability for FakeNode {
    fn network_state(
        &self,
        vmid: Vmid,
        proposed: Option<&EffectivePolicy>,
    ) -> Result<NetworkState> {
        ensure!(!self.state().hides_network, "cannot read the rules");
        let (node, container) = (self.node()?, self.guarded_container(vmid)?);
        let section = &container.config.current;
        let mut plan = Assessment::of_network(&node, &container, section).network;
        if let Some(policy) = proposed {
            plan.allow.clone_from(&policy.allow);
            plan.inbound.clone_from(&policy.inbound);
            plan.domains = policy.all_domains();
            plan.temporary.clone_from(&policy.temporary);
        }
        Ok(NetworkState {
            node_name: node.name,
            environment: node.environment,
            plan: plan.at(clock::now()).into_owned(),
            stored_plan: plan,
            nics: Nic::all_in(section).collect(),
            is_unconfined: false,
            service_down: None,
            proxy_down: None,
            admitted_ports: Vec::new(),
            dhcp_servers: Vec::new(),
            leases: Vec::new(),
            admitted: Vec::new(),
            admissions: Vec::new(),
            proxmox: None,
        })
    }

    fn resolve_exact_names(&self, _: Vmid, _: &[AccessEntry]) -> Vec<LearnedAddress> {
        Vec::new()
    }
}

impl Containment for FakeNode {
    fn set_quarantine_flag(&self, vmid: Vmid, _: Option<ContainerId>) -> Result<()> {
        self.call("set flag")?;
        self.state().quarantine_flags.insert(vmid);
        Ok(())
    }

    fn clear_quarantine_flag(&self, vmid: Vmid, _: &[ContainerId]) -> Result<()> {
        self.call("clear flag")?;
        self.state().quarantine_flags.remove(&vmid);
        Ok(())
    }

    fn cut_off(&self, vmid: Vmid) -> Result<()> {
        if self.is_running(vmid) {
            self.call("cut off")?;
        }
        Ok(())
    }

    fn freeze_if_quarantined(&self, vmid: Vmid) -> Result<()> {
        if self.is_running(vmid) && self.container(vmid)?.is_quarantined {
            self.call("freeze")?;
        }
        Ok(())
    }

    fn thaw(&self, _: Vmid, _: Init) -> Result<()> {
        self.call("thaw")
    }
}
