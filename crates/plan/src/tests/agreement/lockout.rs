//! Compares agentguard's evaluation of random firewall files with the rules that Proxmox loads.
//!
//! These tests cover the iptables back end. `nftables` reuses the cases and counters.

use std::net::IpAddr;

use agentguard_pve::firewall::{
    GuestFirewall, Inputs, NodeFirewall, Probe, ProbeProtocol, Reach, ReachState, RuleDirection,
    Skipped, edit,
};

use super::firewall_files::{FirewallGenerator, PEERS, TestRng};
use super::perl;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

const ORACLE: &str = include_str!("firewall.pl");
const PACKETS: usize = 12;

/// A packet for the oracle, and agentguard's result for a probe that covers this packet.
struct Prediction {
    packet: Value,
    reach: Reach,
}

pub struct Case {
    seed: u64,
    inputs: Inputs,
    guest_fw: String,
    enabled: bool,
    /// agentguard's first warning that the ruleset may not load.
    warning: Option<Skipped>,
    node: Vec<Prediction>,
    guest: Vec<Prediction>,
}

fn service(rng: &mut TestRng, ports: &str) -> (ProbeProtocol, u16) {
    let protocol = [ProbeProtocol::Udp, ProbeProtocol::Icmp]
        .get(rng.below(8))
        .copied()
        .unwrap_or(ProbeProtocol::Tcp);
    (protocol, rng.pick(ports).parse().unwrap())
}

fn packet(
    rng: &mut TestRng,
    source: IpAddr,
    destination: IpAddr,
    (protocol, port): (ProbeProtocol, u16),
) -> Value {
    let name = if protocol == ProbeProtocol::Icmp && source.is_ipv6() {
        json!("ipv6-icmp")
    } else {
        json!(protocol)
    };
    let source_port = rng.pick("40000|40000|53|68|700");
    json!({"source": source, "destination": destination, "protocol": name, "port": port, "source_port": source_port})
}

fn node_prediction(rng: &mut TestRng, firewall: &NodeFirewall) -> Prediction {
    let source = rng.address(PEERS);
    let destination = rng.address(if source.is_ipv4() {
        "192.168.10.5|10.0.0.5"
    } else {
        "2001:db8:10::5"
    });
    let interface = rng.pick("vmbr0|vmbr1");
    let (protocol, port) = service(rng, "22|22|22|8006|8006|8006|2222|443|53");
    let prefix = IpNetwork::from(source).prefix() - if rng.one_in(10) { 8 } else { 0 };
    let reach = firewall.reach(&Probe {
        source: IpNetwork::new(source, prefix).unwrap(),
        destination: (!rng.one_in(10)).then_some(destination),
        interface: (!rng.one_in(10)).then(|| interface.into()),
        protocol,
        port,
    });
    let mut packet = packet(rng, source, destination, (protocol, port));
    packet["chain"] = json!("PVEFW-INPUT");
    packet["interface"] = json!(interface);
    Prediction { packet, reach }
}

fn guest_prediction(rng: &mut TestRng, firewall: &GuestFirewall) -> Prediction {
    let peer = rng.address(PEERS);
    let guest_ip = rng.address(if peer.is_ipv4() {
        "192.168.10.101"
    } else {
        "2001:db8:10::101"
    });
    let nic = rng.below(2);
    let (protocol, port) = service(rng, "22|22|8006|80|443|443|53|53|2222|67");
    let guest_side = format!("veth101i{nic}");
    let far_side = format!("fwln101i{nic}");
    let (direction, source, destination, port_in, port_out) = if rng.one_in(2) {
        (RuleDirection::In, peer, guest_ip, far_side, guest_side)
    } else {
        (RuleDirection::Out, guest_ip, peer, guest_side, far_side)
    };
    let reach = firewall.decide(
        direction,
        &format!("net{nic}"),
        protocol,
        source,
        destination,
        port,
    );
    let mut packet = packet(rng, source, destination, (protocol, port));
    packet["chain"] = json!("PVEFW-FORWARD");
    packet["port_in"] = json!(port_in);
    packet["port_out"] = json!(port_out);
    Prediction { packet, reach }
}

impl Case {
    /// Generates a case. `adapt` may change the node and the guest's file before they are parsed.
    pub fn new(
        seed: u64,
        allow_fatal: bool,
        adapt: impl Fn(&mut TestRng, &mut Inputs, &mut String),
    ) -> Self {
        let rng = &mut TestRng::new(seed);
        let mut generator = FirewallGenerator::new(rng, allow_fatal);
        let mut inputs = generator.node();
        let mut guest_fw = generator.guest_fw();
        // Also test the files that agentguard's own edits produce.
        if rng.one_in(5) {
            let before = inputs.cluster_fw.clone().unwrap_or_default();
            let address = rng
                .pick("192.168.20.30|192.168.0.0/16|10.8.0.0/24|2001:db8:20::/48")
                .parse()
                .unwrap();
            let edited = edit::add_management(
                &before,
                address,
                NodeFirewall::read(&inputs).local_network(),
            );
            inputs.cluster_fw = Some(edited.ok().flatten().unwrap_or(before));
        }
        adapt(rng, &mut inputs, &mut guest_fw);
        let firewall = NodeFirewall::read(&inputs);
        let guest = GuestFirewall::read(guest_fw.as_bytes(), &firewall);
        Self {
            seed,
            enabled: firewall.enabled(),
            warning: firewall
                .skipped()
                .iter()
                .chain(guest.skipped())
                .find(|line| line.stops_updates)
                .cloned(),
            node: (0..PACKETS)
                .map(|_| node_prediction(rng, &firewall))
                .collect(),
            guest: (0..PACKETS)
                .map(|_| guest_prediction(rng, &guest))
                .collect(),
            inputs,
            guest_fw,
        }
    }

    fn files(&self) -> [(&str, String); 3] {
        let text =
            |bytes: &Option<Vec<u8>>| String::from_utf8(bytes.clone().unwrap_or_default()).unwrap();
        let Inputs {
            cluster_fw,
            host_fw,
            ..
        } = &self.inputs;
        [
            ("cluster.fw", text(cluster_fw)),
            ("host.fw", text(host_fw)),
            ("101.fw", self.guest_fw.clone()),
        ]
    }

    fn question(&self) -> Value {
        let routes = |v4: bool| -> Vec<Value> {
            let networks = self
                .inputs
                .routes
                .iter()
                .map(|route| route.network)
                .filter(|net| net.is_ipv4() == v4);
            networks
                .map(|net| json!({"dest": net.ip(), "mask": net.mask(), "prefix": net.prefix()}))
                .collect()
        };
        json!({
            "files": self.files().into_iter().collect::<Value>(),
            "now": self.inputs.now,
            "node_address": self.inputs.hostname_addresses[0],
            "routes4": routes(true),
            "routes6": routes(false),
            "packets": self.node.iter().chain(&self.guest).map(|claim| &claim.packet).collect::<Vec<_>>(),
        })
    }
}

#[derive(Debug, Default)]
pub struct VerdictCounts {
    open: usize,
    blocked: usize,
    unknown: usize,
}

impl VerdictCounts {
    pub fn unknown_percent(&self) -> f64 {
        100.0 * self.unknown as f64 / (self.open + self.blocked + self.unknown) as f64
    }
}

#[derive(Debug, Default)]
pub struct FirewallComparison {
    pub node: VerdictCounts,
    pub guest: VerdictCounts,
    /// The number of cases in which proxmox-firewall has nothing to load. The iptables oracle
    /// compiles them regardless.
    switched_off: usize,
    pub refused: usize,
    pub warned_but_loaded: usize,
    disagreements: usize,
}

impl FirewallComparison {
    fn add(&mut self, case: &Case, expected: &Value) {
        let mut faults = Vec::new();
        if expected["enabled"] != case.enabled {
            faults.push(format!("enabled is {} to Proxmox", expected["enabled"]));
        }
        let refusal = expected["refusal"].as_str();
        let idle = expected["idle"] == true;
        self.switched_off += usize::from(idle);
        self.refused += usize::from(refusal.is_some());
        if let Some(warning) = &case.warning
            && refusal.is_none()
            && !idle
        {
            self.warned_but_loaded += 1;
            if self.warned_but_loaded <= 40 {
                println!(
                    "seed {} loads, in spite of '{}': {}",
                    case.seed, warning.text, warning.reason
                );
            }
        }
        if let Some(refusal) = refusal
            && case.warning.is_none()
        {
            faults.push(format!("no warning of: {refusal}"));
        }

        for (index, claim) in case
            .node
            .iter()
            .chain(&case.guest)
            .enumerate()
            .filter(|_| !idle)
        {
            let score = if index < PACKETS {
                &mut self.node
            } else {
                &mut self.guest
            };
            match claim.reach.state {
                ReachState::Open => score.open += 1,
                ReachState::Blocked => score.blocked += 1,
                ReachState::Unknown => score.unknown += 1,
            }
            let verdict = &expected["verdicts"][index];
            if refusal.is_none()
                && claim.reach.state != ReachState::Unknown
                && *verdict != json!(claim.reach.state)
            {
                faults.push(format!(
                    "{} is {verdict}, not {:?}",
                    claim.packet, claim.reach
                ));
            }
        }
        self.disagreements += faults.len();
        if !faults.is_empty() && self.disagreements - faults.len() < 20 {
            println!("seed {}: {}", case.seed, faults[0]);
            for (name, text) in case.files() {
                println!("--- {name}\n{}", text.replace('\r', "<CR>"));
            }
        }
    }
}

pub fn compare(
    oracle: &str,
    first_seed: u64,
    count: u64,
    case: impl Fn(u64) -> Case,
) -> FirewallComparison {
    let count = perl::case_count(count);
    let cases: Vec<Case> = (first_seed..first_seed + count).map(case).collect();
    let answers = perl::ask(
        oracle,
        &cases.iter().map(Case::question).collect::<Vec<_>>(),
    );
    let mut comparison = FirewallComparison::default();
    for (case, expected) in cases.iter().zip(&answers) {
        comparison.add(case, expected);
    }
    let node = comparison.node.unknown_percent();
    let guest = comparison.guest.unknown_percent();
    println!("{count} cases: {comparison:?}; unknown: node {node:.2}%, guest {guest:.2}%");
    assert_eq!(comparison.disagreements, 0);
    comparison
}

#[test]
#[ignore = "needs Proxmox's Perl modules"]
fn open_and_blocked_are_what_proxmox_loads() {
    let comparison = compare(ORACLE, 0, 5000, |seed| Case::new(seed, false, |_, _, _| {}));
    assert!(comparison.node.unknown_percent() < 2.0 && comparison.guest.unknown_percent() < 2.0);
}

#[test]
#[ignore = "needs Proxmox's Perl modules"]
fn every_ruleset_that_fails_to_load_is_warned_of() {
    let comparison = compare(ORACLE, 1_000_000, 1000, |seed| {
        Case::new(seed, true, |_, _, _| {})
    });
    assert!(
        comparison.refused > 0,
        "no case failed to load, so this test shows nothing"
    );
}
