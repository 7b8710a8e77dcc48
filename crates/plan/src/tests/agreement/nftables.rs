//! Runs the cases of `lockout` and `written` through proxmox-firewall, the nftables back end.

use agentguard_pve::firewall::{Backend, CLUSTER_FW, Inputs, NodeFirewall};

use super::firewall_files::{NOW, TestRng};
use super::lockout::{Case, FirewallComparison, compare};
use super::{perl, written};
use serde_json::{Value, json};

const ORACLE: &str = include_str!("nftables.pl");
const CHOICE: &str = "\n[OPTIONS]\nnftables: 1\n";
const GUEST_FW: &str = "101.fw";

/// Returns the version of proxmox-firewall. Panics if it is not installed.
fn installed_version() -> [u32; 3] {
    let answer = perl::ask(ORACLE, &[json!({"version": true})]).remove(0);
    println!("proxmox-firewall {answer}");
    serde_json::from_value(answer).unwrap()
}

fn choose_nftables(rng: &mut TestRng, inputs: &mut Inputs, guest_fw: &str, version: [u32; 3]) {
    inputs.nftables_installed = true;
    inputs.nftables_version = Some(version);
    inputs
        .host_fw
        .get_or_insert_default()
        .extend(CHOICE.bytes());
    inputs.guest_fws = vec![(GUEST_FW.into(), guest_fw.into())];
    // proxmox-firewall compiles nothing while the firewall is disabled.
    if let Some(file) = &mut inputs.cluster_fw
        && !rng.one_in(10)
    {
        *file = String::from_utf8_lossy(file)
            .replace("enable: 0", "enable: 1")
            .into();
    }
    assert_eq!(NodeFirewall::read(inputs).backend(), Backend::Nftables);
}

/// Deletes lines that agentguard reports as fatal, in random order, until at most `kept` remain.
/// Most random files have several, and each would mask the others.
fn remove_fatal_lines(rng: &mut TestRng, inputs: &mut Inputs, kept: usize) {
    loop {
        let firewall = NodeFirewall::read(inputs);
        let fatal_lines: Vec<_> = firewall
            .skipped()
            .iter()
            .filter(|line| line.stops_updates)
            .collect();
        if fatal_lines.len() <= kept {
            return;
        }
        let fatal_line = fatal_lines[rng.below(fatal_lines.len())];
        let file = match fatal_line.file.as_str() {
            CLUSTER_FW => inputs.cluster_fw.as_mut().unwrap(),
            GUEST_FW => &mut inputs.guest_fws[0].1,
            _ => inputs.host_fw.as_mut().unwrap(),
        };
        let mut lines: Vec<_> = file.split_inclusive(|&byte| byte == b'\n').collect();
        lines.remove(fatal_line.line - 1);
        *file = lines.concat();
    }
}

fn compare_with_warnings(kept: usize, first_seed: u64, count: u64) -> FirewallComparison {
    let version = installed_version();
    compare(ORACLE, first_seed, count, |seed| {
        Case::new(seed, seed % 2 == 1, |rng, inputs, guest_fw| {
            choose_nftables(rng, inputs, guest_fw, version);
            remove_fatal_lines(rng, inputs, kept);
            *guest_fw = String::from_utf8(inputs.guest_fws[0].1.clone()).unwrap();
        })
    })
}

#[test]
#[ignore = "needs proxmox-firewall"]
fn open_and_blocked_are_what_proxmox_loads() {
    let comparison = compare_with_warnings(0, 0, 300);
    assert!(comparison.node.unknown_percent() < 5.0 && comparison.guest.unknown_percent() < 2.0);
}

#[test]
#[ignore = "needs proxmox-firewall"]
fn a_line_that_we_warn_of_stops_all_updates() {
    let comparison = compare_with_warnings(1, 1_000_000, 300);
    assert!(
        comparison.refused > 0,
        "no case failed to load, so this test shows nothing"
    );
    assert!(
        comparison.warned_but_loaded * 10 <= comparison.refused,
        "too many false warnings"
    );
}

#[test]
#[ignore = "needs proxmox-firewall"]
fn what_we_write_loads_without_a_warning() {
    installed_version();
    let mut cases = written::cases(200);
    cases.retain(|case| !case.has_random_lines());
    let question = |case: &written::Case| {
        let mut question = case.question();
        question["files"]["host.fw"] = json!(CHOICE);
        question
    };
    let answers = perl::ask(ORACLE, &cases.iter().map(question).collect::<Vec<_>>());
    written::judge(&cases, answers, |case, mut answer| {
        if answer["warnings"] != json!([]) {
            return Err(answer.to_string());
        }
        case.check_verdicts(
            &serde_json::from_value::<Vec<String>>(answer["verdicts"].take()).unwrap(),
        )
    });
}

/// The model does not read guest configs. docs/agreement.md lists these cases as a known
/// difference.
#[test]
#[ignore = "needs proxmox-firewall"]
fn some_guest_configs_stop_all_updates() {
    installed_version();
    let nic = "name=eth0,bridge=vmbr0,firewall=1,hwaddr=bc:24:11:00:00:01";
    let question = |config: String| {
        let cluster_fw = "[OPTIONS]\nenable: 1\n";
        let files = json!({"cluster.fw": cluster_fw, "host.fw": CHOICE, "101.conf": config});
        json!({"files": files, "now": NOW, "node_address": "192.168.10.5", "packets": []})
    };
    let configs = [
        format!("net30: {nic},type=veth\n"),
        format!("net31: {nic},type=veth\n"),
        format!("net0: {nic},type=veth\nnet0: {nic},type=veth\n"),
        format!("net0: {nic}\n"),
    ];
    let stops = |answer: &Value| answer["refusal"].is_string();
    let stopped: Vec<_> = perl::ask(ORACLE, &configs.map(question))
        .iter()
        .map(stops)
        .collect();
    assert_eq!(stopped, [false, true, true, true]);
}
