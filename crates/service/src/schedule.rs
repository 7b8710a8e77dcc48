//! Decides when each container is planned again. This module is pure: callers pass in the time and
//! their observations, and it never blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use agentguard_plan::model::facts::NodeNetwork;
use agentguard_pve::id::Vmid;

/// The interval for polling pmxcfs, which has no change notifications.
pub const POLL: Duration = Duration::from_secs(1);
/// The interval for polling the files of other nodes and of SDN, which are numerous and rarely
/// change.
const CLUSTER_POLL: Duration = Duration::from_secs(3);
/// How long the policy must stay unchanged before it is used. An editor truncates a file before
/// writing it, and an empty policy is more permissive.
pub const SETTLE: Duration = Duration::from_millis(500);
/// How long to wait for further events, because they arrive in bursts.
const DEBOUNCE: Duration = Duration::from_millis(200);
/// The interval between full checks, which catch changes that raise no event, such as a new
/// resolver or an edited `VMID.fw`.
const SWEEP: Duration = Duration::from_secs(300);
/// How long `post-stop` has to remove the rules itself.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a start may take after its `pre-start`.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// An event that causes replanning.
pub enum ReplanTrigger {
    Container(Vmid),
    /// The container has a new lease, and is about to use a different router or resolver.
    Lease(Vmid),
    /// The node's addresses or routes may have changed.
    NodeNetwork,
}

/// The work that is currently due.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DueWork {
    pub containers: BTreeSet<Vmid>,
    /// Whether to check every container that is running or has rules.
    pub everything: bool,
    /// Whether to read the node's addresses and routes, even if no container is due.
    pub network: bool,
}

/// The planner's timers and pending work. `Policy` is the content of the policy file.
pub struct Schedule<Policy> {
    /// The last content that stayed the same for [`SETTLE`].
    policy: Option<Policy>,
    /// Newer content, and when it was first seen.
    unsettled: Option<(Policy, Instant)>,
    versions: BTreeMap<Vmid, u64>,
    /// The network environment that the last round planned with.
    network: Option<NodeNetwork>,
    next_poll: Instant,
    next_cluster_poll: Instant,
    next_sweep: Instant,
    next_network_check: Option<Instant>,
    due: BTreeMap<Vmid, Instant>,
    stopped_since: BTreeMap<Vmid, Instant>,
}

impl<Policy: PartialEq> Schedule<Policy> {
    pub fn new(now: Instant) -> Self {
        Self {
            policy: None,
            unsettled: None,
            versions: BTreeMap::new(),
            network: None,
            next_poll: now,
            next_cluster_poll: now,
            next_sweep: now,
            next_network_check: None,
            due: BTreeMap::new(),
            stopped_since: BTreeMap::new(),
        }
    }

    pub fn policy(&self) -> Option<&Policy> {
        self.policy.as_ref()
    }

    /// Schedules the container to be reconciled no later than `time`.
    pub fn reconcile_by(&mut self, vmid: Vmid, time: Instant) {
        let due = self.due.entry(vmid).or_insert(time);
        *due = time.min(*due);
    }

    pub fn sweep_by(&mut self, time: Instant) {
        self.next_sweep = time.min(self.next_sweep);
    }

    pub fn trigger(&mut self, trigger: ReplanTrigger, now: Instant) {
        match trigger {
            ReplanTrigger::Container(vmid) => {
                self.stopped_since.remove(&vmid);
                self.reconcile_by(vmid, now + DEBOUNCE);
            }
            ReplanTrigger::Lease(vmid) => self.reconcile_by(vmid, now),
            ReplanTrigger::NodeNetwork => {
                self.next_network_check.get_or_insert(now + DEBOUNCE);
            }
        }
    }

    /// Returns whether a poll is due. If so, the caller reads pmxcfs and calls
    /// [`Self::observe_pmxcfs`].
    pub fn take_poll(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_poll;
        if is_due {
            self.next_poll = now + POLL;
        }
        is_due
    }

    /// Returns whether this poll should include the cluster's files.
    pub fn take_cluster_poll(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_cluster_poll;
        if is_due {
            self.next_cluster_poll = now + CLUSTER_POLL;
        }
        is_due
    }

    /// Records the result of a poll. `versions` holds a number for each guest that changes whenever
    /// its config is written.
    pub fn observe_pmxcfs(&mut self, versions: BTreeMap<Vmid, u64>, policy: Policy, now: Instant) {
        for (&vmid, version) in &versions {
            if self.versions.get(&vmid) != Some(version) {
                self.reconcile_by(vmid, now);
            }
        }
        self.versions = versions;

        match self.unsettled.take() {
            _ if self.policy.as_ref() == Some(&policy) => {}
            Some((seen, since)) if seen == policy && now >= since + SETTLE => {
                self.policy = Some(policy);
                self.sweep_by(now);
            }
            Some((seen, since)) if seen == policy => self.unsettled = Some((seen, since)),
            _ => {
                self.unsettled = Some((policy, now));
                self.next_poll = now + SETTLE;
            }
        }
    }

    /// Records the network environment that a round plans with, and must be called by every round.
    /// Returns true if it has changed, in which case every container is due.
    ///
    /// The start hooks compute their own plan, but a round always follows them, so no container
    /// keeps a plan for an outdated environment.
    #[must_use]
    pub fn observe_network(&mut self, surroundings: &NodeNetwork) -> bool {
        self.network.replace(surroundings.clone()).as_ref() != Some(surroundings)
    }

    pub fn take_due(&mut self, now: Instant) -> DueWork {
        let containers = self
            .due
            .iter()
            .filter(|(_, time)| **time <= now)
            .map(|(vmid, _)| *vmid)
            .collect();
        self.due.retain(|_, time| *time > now);
        let everything = now >= self.next_sweep;
        if everything {
            self.next_sweep = now + SWEEP;
        }
        DueWork {
            containers,
            everything,
            network: self
                .next_network_check
                .take_if(|time| *time <= now)
                .is_some(),
        }
    }

    /// Returns whether the hooks of a stopped container that still has rules have had enough time
    /// to remove them.
    pub fn is_cleanup_due(&mut self, vmid: Vmid, is_starting: bool, now: Instant) -> bool {
        let since = *self.stopped_since.entry(vmid).or_insert(now);
        now >= since
            + if is_starting {
                START_TIMEOUT
            } else {
                STOP_TIMEOUT
            }
    }

    /// Cancels the pending cleanup for a container that is running or has no rules.
    pub fn cancel_cleanup(&mut self, vmid: Vmid) {
        self.stopped_since.remove(&vmid);
    }

    pub fn next_wake(&self) -> Instant {
        let others = self.due.values().copied().chain(self.next_network_check);
        others.fold(self.next_poll.min(self.next_sweep), Instant::min)
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::facts::NodeAddress;
    use agentguard_plan::testing::samples::{home, vmid};

    use super::*;

    /// Returns a schedule with the policy "old" active and nothing due, and the current time.
    fn settled() -> (Schedule<&'static str>, Instant) {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let now = start + SETTLE;
        for time in [start, now] {
            assert!(schedule.take_poll(time));
            schedule.observe_pmxcfs(BTreeMap::new(), "old", time);
        }
        assert!(schedule.take_due(now).everything);
        (schedule, now)
    }

    #[test]
    fn an_idle_service_wakes_only_to_poll_and_to_sweep() {
        let (mut schedule, now) = settled();
        assert_eq!(schedule.next_wake(), now + POLL);
        assert_eq!(schedule.take_due(now + SWEEP - POLL), DueWork::default());
        assert!(schedule.take_due(now + SWEEP).everything);
    }

    #[test]
    fn a_policy_is_used_only_after_it_has_settled() {
        let (mut schedule, now) = settled();
        schedule.observe_pmxcfs(BTreeMap::new(), "", now);
        assert_eq!(schedule.next_wake(), now + SETTLE);
        schedule.observe_pmxcfs(BTreeMap::new(), "new", now + SETTLE);
        assert_eq!(
            (
                schedule.policy().copied(),
                schedule.take_due(now + SETTLE).everything
            ),
            (Some("old"), false)
        );
        schedule.observe_pmxcfs(BTreeMap::new(), "new", now + 2 * SETTLE);
        assert_eq!(
            (
                schedule.policy().copied(),
                schedule.take_due(now + 2 * SETTLE).everything
            ),
            (Some("new"), true)
        );
    }

    #[test]
    fn a_container_is_due_once_for_each_new_config() {
        let (mut schedule, now) = settled();
        let due = [1, 1, 2].map(|version| {
            schedule.observe_pmxcfs([(vmid(), version)].into(), "old", now);
            schedule.take_due(now).containers.len()
        });
        assert_eq!(due, [1, 0, 1]);
    }

    #[test]
    fn a_stream_of_triggers_cannot_postpone_the_work() {
        let (mut schedule, now) = settled();
        for time in [now, now + DEBOUNCE / 2] {
            schedule.trigger(ReplanTrigger::Container(vmid()), time);
            schedule.trigger(ReplanTrigger::NodeNetwork, time);
            assert_eq!(schedule.take_due(time), DueWork::default());
        }
        let expected = DueWork {
            containers: [vmid()].into(),
            everything: false,
            network: true,
        };
        assert_eq!(schedule.take_due(now + DEBOUNCE), expected);
    }

    #[test]
    fn a_subnet_that_comes_back_is_a_change() {
        let (mut schedule, _) = settled();
        let mut with_subnet = home();
        with_subnet.addresses.push(NodeAddress {
            interface: "vmbr0".into(),
            network: "203.0.113.65/28".parse().unwrap(),
        });
        let changes = [&with_subnet, &with_subnet, &home(), &with_subnet]
            .map(|seen| schedule.observe_network(seen));
        assert_eq!(changes, [true, false, true, true]);
    }

    #[test]
    fn rules_are_left_to_the_hooks_for_a_while_and_longer_during_a_start() {
        let (mut schedule, now) = settled();
        assert!(!schedule.is_cleanup_due(vmid(), false, now));
        assert!(!schedule.is_cleanup_due(vmid(), true, now + STOP_TIMEOUT));
        assert!(schedule.is_cleanup_due(vmid(), false, now + STOP_TIMEOUT));
        schedule.trigger(ReplanTrigger::Container(vmid()), now);
        assert!(!schedule.is_cleanup_due(vmid(), false, now + START_TIMEOUT));
    }
}
