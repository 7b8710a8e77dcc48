//! `egress`, `domains` and presets.

use agentguard::judge::identity;
use agentguard::model::learned::{Admission, Remembered};
use agentguard::model::mark::Mark;
use agentguard::model::name::{Domain, Name};
use agentguard::model::text::join;
use agentguard::policy::{Opening, Policy};
use agentguard::pve::container::Config;
use agentguard::render::nft::{Load, Present};

use crate::samples::{STATIC, home, ids, plan, plan_in, vmid};

const ALLOWLIST: &str = "[defaults]\negress = 'allowlist'\n";

#[test]
fn a_wildcard_matches_whole_labels_below_its_name() {
    let plan = plan(STATIC, &format!("{ALLOWLIST}domains = ['*.Example.org.', 'example.net']"));
    let allows = |name: &str| plan.allows_name(&name.parse().unwrap());
    assert!(["a.example.org", "A.b.example.org", "example.net"].into_iter().all(allows));
    assert!(
        !["example.org", "badexample.org", "a.example.org.evil.test", "a.example.net"]
            .into_iter()
            .any(allows)
    );
}

#[test]
fn a_label_with_a_dot_in_it_is_no_name() {
    assert_eq!(Name::from_labels([&b"a.example"[..], b"org"]), None);
    assert_eq!(Name::from_labels([&b"a\x1b[2J"[..], b"org"]), None);
    assert_eq!(Name::from_labels([&b"--inbound"[..], b"org"]), None);
}

#[test]
fn mistakes_in_a_domain_are_named() {
    for (text, says) in [
        ("https://example.org/x", "URL"),
        ("example.org:443", "port"),
        ("198.51.100.7", "belongs in `allow`"),
        ("*", "learn"),
        ("a.*.org", "stands first"),
        ("bücher.example", "xn--"),
        ("a..org", "not a name"),
        ("", "not a name"),
    ] {
        assert!(text.parse::<Domain>().unwrap_err().contains(says), "{text}");
    }
    assert!("192.168.1.300".parse::<Opening>().unwrap_err().contains("IPv4"));
    assert!("from".parse::<Opening>().unwrap_err().contains("in quotes"));
    assert!("1password.com".parse::<Opening>().unwrap().is_name());
}

#[test]
fn presets_are_spelt_out_and_the_admins_win() {
    let domains =
        |presets: &str| join(plan(STATIC, &format!("{ALLOWLIST}domains = ['@codex']\n{presets}")).domains);
    assert_eq!(domains(""), "api.openai.com, auth.openai.com, chatgpt.com");
    assert_eq!(domains("[presets]\ncodex = ['*.example.org']"), "*.example.org");
    let all = plan(STATIC, &format!("{ALLOWLIST}domains = ['@claude', '@gemini', '@copilot', '@github']"));
    assert_eq!(all.domains.len(), 18);
    let error = |text: &str| Policy::parse(text.as_bytes()).errors(vmid()).remove(0).message;
    assert!(error("[container.101]\ndomains = ['@cluade']").contains("@claude, @codex"));
    assert!(error("[presets]\nall = ['@claude']").contains("cannot name another"));
    let huge =
        format!("[presets]\na = {:?}\n[defaults]\ndomains = {:?}", vec!["a.example"; 512], vec!["@a"; 5]);
    assert!(error(&huge).contains("2048 names at most"));
}

#[test]
fn the_service_asks_the_policys_resolvers_else_the_containers_else_the_nodes() {
    let mut around = home();
    around.resolvers = vec!["127.0.0.53".parse().unwrap()];
    let asked = |config: &str, more: &str| {
        let (plan, findings) =
            plan_in(&around, config, &format!("{ALLOWLIST}domains = ['a.example']\n{more}"));
        assert_eq!((plan.resolvers, plan.dhcp_resolver, findings), (vec![], false, vec![]));
        join(plan.forwarders)
    };
    let own = format!("{STATIC}nameserver: 10.0.0.53\n");
    assert_eq!(
        [asked(STATIC, ""), asked(&own, ""), asked(&own, "dns = ['10.0.0.1']")],
        ["127.0.0.53", "10.0.0.53", "10.0.0.1"]
    );
}

#[test]
fn a_copy_is_held_to_the_stricter_of_its_mark_and_its_source() {
    let config = Config::parse(b"hookscript: local:snippets/agentguard\n");
    let judge = |egress: &str, policy: &str| {
        let mark =
            Mark::find(format!("OUT DROP # [agentguard] v1 vmid=100 egress={egress}").as_bytes()).unwrap();
        identity::judge(vmid(), &config.current, mark.as_ref(), &Policy::parse(policy.as_bytes()))
    };
    assert_eq!(ids(&judge("allowlist", "")), ["clone"]);
    assert_eq!(ids(&judge("internet", "[container.100]\negress = 'none'")), ["clone"]);
    assert_eq!(judge("allowlist", ALLOWLIST), []);
}

#[test]
fn new_rules_are_told_only_the_public_addresses_of_names_that_are_still_allowed() {
    let plan = plan(STATIC, &format!("{ALLOWLIST}domains = ['kept.example']\ndeny = ['203.0.113.4']"));
    let admissions = [
        ("203.0.113.1", "kept.example", 130),
        ("203.0.113.2", "kept.example", 90),
        ("203.0.113.3", "revoked.example", 130),
        ("203.0.113.4", "kept.example", 130),
        ("192.168.1.20", "kept.example", 130),
    ]
    .map(|(address, name, until)| Admission {
        address: address.parse().unwrap(),
        name: name.parse().unwrap(),
        until,
    });
    let remembered = Remembered { admissions: admissions.into(), now: 100, ..Remembered::default() };
    let script =
        Load { plan: &plan, present: Present::default(), earlier: Some(&plan), plugged: vec![], remembered }
            .script();
    let elements = |set: &str| {
        script
            .lines()
            .find(|line| line.contains(&format!("set {set} ")))
            .unwrap()
            .split_once("elements = ")
            .unwrap()
            .1
    };
    assert_eq!(elements("c101_admitted"), "{ 203.0.113.1 timeout 30s }; }");
    assert_eq!(elements("c101_busy"), "{ 203.0.113.1, 203.0.113.2 }; }");
}
