//! Checks that pve-firewall loads the `VMID.fw` files that agentguard writes, and enforces the
//! plan.

use std::net::Ipv4Addr;

use super::firewall_files::{FirewallGenerator, NOW, TestRng};
use super::perl;
use crate::model::mark::{Mark, TAG, managed_rule_comment};
use crate::model::net::{Protocol, Service};
use crate::model::plan::{Egress, NetworkPlan};
use crate::testing::samples::{STATIC, any_address, any_plan, any_port, plan, seeded, with_guard};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde::Deserialize;
use serde_json::{Value, json};

const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 1, 51);
const PACKETS: usize = 24;

/// The content of the file before agentguard added its rules.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Before {
    Nothing,
    /// Rules that accept everything, which must not allow more than the plan does.
    WideOpen,
    Handwritten,
    /// Random content, which may cause Proxmox to warn about the admin's lines.
    Odd,
}

#[derive(Clone, Debug)]
struct Packet {
    outgoing: bool,
    peer: Ipv4Addr,
    service: Service,
}

pub struct Case {
    before: Before,
    plan: NetworkPlan,
    pub file: String,
    packets: Vec<Packet>,
}

#[derive(Deserialize)]
struct OracleResult {
    refusal: Option<String>,
    warnings: Vec<String>,
    verdicts: Vec<String>,
    guest: GuestFile,
}

#[derive(Deserialize)]
struct GuestFile {
    enabled: u8,
    /// The comments of the rules that Proxmox uses.
    comments: Vec<String>,
    /// The file after Proxmox has saved it, or `None` if the admin's lines prevent saving.
    saved: Option<String>,
}

/// Generates plans that cover every egress mode, a quarantine, and more ports than fit in one
/// iptables rule.
fn any_written_plan() -> impl Strategy<Value = NetworkPlan> {
    let ports: Vec<_> = (1..40).map(|port| port * 2).collect();
    let allowed: Vec<_> = ports
        .iter()
        .map(|port| format!("10.1.2.3:{port}"))
        .collect();
    let crowded = plan(
        STATIC,
        &format!("[defaults]\nallow = {allowed:?}\ninbound = {ports:?}"),
    );
    let modes = select(vec![Egress::Allowlist, Egress::Learn, Egress::None]);
    prop_oneof![
        15 => any_plan(),
        3 => (any_plan(), modes).prop_map(|(plan, egress)| NetworkPlan { egress, ..plan }),
        1 => any_plan().prop_map(|plan| NetworkPlan { quarantined: true, ..plan }.without_nics()),
        1 => Just(crowded),
    ]
}

fn any_packet() -> impl Strategy<Value = Packet> {
    let port = (select(Protocol::BOTH.to_vec()), any_port())
        .prop_map(|(kind, port)| Service::Port(kind, port));
    (
        any::<bool>(),
        any_address(),
        prop_oneof![4 => port, 1 => Just(Service::Other)],
    )
        .prop_map(|(outgoing, peer, service)| Packet {
            outgoing,
            peer,
            service,
        })
}

impl Packet {
    fn question(&self) -> Value {
        let (protocol, port) = match self.service {
            Service::Port(protocol, port) => (protocol.to_string(), port),
            Service::Other => ("icmp".into(), 0),
        };
        let inside = (OWN_ADDRESS, "veth101i0");
        let outside = (self.peer, "fwln101i0");
        let (from, to) = if self.outgoing {
            (inside, outside)
        } else {
            (outside, inside)
        };
        json!({
            "chain": "PVEFW-FORWARD", "protocol": protocol, "port": port, "source_port": 40000,
            "source": from.0, "port_in": from.1, "destination": to.0, "port_out": to.1,
        })
    }

    /// Returns whether `VMID.fw` should allow this packet. With DHCP, any host on the subnet could
    /// be the server. The file cannot filter by domain name, so that is left to the kernel rules.
    fn passes(&self, plan: &NetworkPlan) -> bool {
        let egress = if plan.egress.is_by_name() {
            Egress::Internet
        } else {
            plan.egress
        };
        let plan = NetworkPlan {
            egress,
            ..plan.clone()
        };
        if self.outgoing {
            plan.decide(self.peer, self.service, &[self.peer])
                .is_allowed()
        } else {
            plan.decide_inbound(self.peer, self.service).is_some()
        }
    }
}

fn require(holds: bool, fault: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

impl Case {
    fn new(seed: u64, plan: NetworkPlan, packets: Vec<Packet>) -> Self {
        let (before, original) = match seed % 4 {
            0 => (Before::Nothing, None),
            1 => (
                Before::WideOpen,
                Some("[OPTIONS]\nenable: 0\n[RULES]\nOUT ACCEPT\nIN ACCEPT".into()),
            ),
            2 => (
                Before::Handwritten,
                Some(include_str!("../../../../../tests/fixtures/handwritten.fw").into()),
            ),
            _ => (
                Before::Odd,
                Some(FirewallGenerator::new(&mut TestRng::new(seed), false).guest_fw()),
            ),
        };
        let file =
            String::from_utf8(with_guard(original.as_deref().map(str::as_bytes), &plan)).unwrap();
        Self {
            before,
            plan,
            file,
            packets,
        }
    }

    pub fn question(&self) -> Value {
        json!({
            "files": {"cluster.fw": "[OPTIONS]\nenable: 1\n", "101.fw": self.file},
            "now": NOW, "node_address": "192.168.1.5", "routes4": [], "routes6": [], "describe_guest": true,
            "packets": self.packets.iter().map(Packet::question).collect::<Vec<_>>(),
        })
    }

    pub fn has_random_lines(&self) -> bool {
        self.before == Before::Odd
    }

    /// Returns whether the verdicts must equal the plan's. In the other cases, the admin's rules
    /// may block more.
    fn must_match_the_plan(&self) -> bool {
        matches!(self.before, Before::Nothing | Before::WideOpen)
    }

    fn check(&self, expected: &OracleResult) -> Result<(), String> {
        let managed_rules: Vec<_> = self
            .file
            .lines()
            .zip(1..)
            .filter_map(|(line, number)| Some((number, managed_rule_comment(line.as_bytes())?)))
            .collect();
        let concerns_us = |warning: &&String| {
            self.before != Before::Odd
                || managed_rules
                    .iter()
                    .any(|(number, _)| warning.contains(&format!("(line {number})")))
        };
        if let Some(problem) = expected
            .refusal
            .as_ref()
            .or(expected.warnings.iter().find(concerns_us))
        {
            return Err(problem.clone());
        }
        require(expected.guest.enabled == 1, "the guest's firewall is off")?;
        let used = expected
            .guest
            .comments
            .iter()
            .filter_map(|comment| comment.strip_prefix(TAG));
        let all_used = used
            .map(|comment| comment.trim().as_bytes())
            .eq(managed_rules.iter().map(|(_, comment)| *comment));
        require(all_used, "Proxmox does not use all of our rules")?;

        match &expected.guest.saved {
            Some(saved) => {
                let same_mark = Mark::find(saved.as_bytes()) == Mark::find(self.file.as_bytes());
                require(same_mark, "the mark does not survive the web UI")?;
            }
            None => require(
                self.before == Before::Odd,
                "the web UI cannot save the file",
            )?,
        }
        self.check_verdicts(&expected.verdicts)
    }

    pub fn check_verdicts(&self, verdicts: &[String]) -> Result<(), String> {
        require(verdicts.len() == PACKETS, "packets went unanswered")?;
        for (packet, verdict) in self.packets.iter().zip(verdicts) {
            let proxmox = verdict == "open";
            let kernel = packet.passes(&self.plan);
            require(
                proxmox == kernel || !self.must_match_the_plan(),
                &format!("{packet:?} is {verdict}, against the plan"),
            )?;
        }
        Ok(())
    }
}

pub fn cases(count: u64) -> Vec<Case> {
    let mut runner = TestRunner::new(seeded(1));
    let strategy = (
        any_written_plan(),
        prop::collection::vec(any_packet(), PACKETS),
    );
    (0..perl::case_count(count))
        .map(|seed| {
            let (plan, packets) = strategy.new_tree(&mut runner).unwrap().current();
            Case::new(seed, plan, packets)
        })
        .collect()
}

pub fn judge(
    cases: &[Case],
    answers: Vec<Value>,
    check: impl Fn(&Case, Value) -> Result<(), String>,
) {
    let mut failures = 0;
    for (seed, (case, answer)) in cases.iter().zip(answers).enumerate() {
        if let Err(fault) = check(case, answer) {
            failures += 1;
            if failures <= 5 {
                println!("seed {seed}: {fault}\n{}", case.file.replace('\r', "<CR>"));
            }
        }
    }
    let rules = cases
        .iter()
        .flat_map(|case| case.file.lines())
        .filter_map(|line| managed_rule_comment(line.as_bytes()));
    let packets = PACKETS
        * cases
            .iter()
            .filter(|case| case.must_match_the_plan())
            .count();
    let files = cases.len();
    let rules = rules.count();
    println!(
        "{files} written files, {rules} rules of ours, {packets} packets held to the plan: {failures} failed"
    );
    assert_eq!(failures, 0);
}

#[test]
#[ignore = "needs Proxmox's Perl modules"]
fn what_we_write_loads_without_a_warning() {
    let cases = cases(1000);
    let answers = perl::ask(
        include_str!("firewall.pl"),
        &cases.iter().map(Case::question).collect::<Vec<_>>(),
    );
    judge(&cases, answers, |case, answer| {
        case.check(&serde_json::from_value(answer).unwrap())
    });
}
