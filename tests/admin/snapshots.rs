use agentguard::judge::snapshots::{QUARANTINE, Role, fresh_name, in_the_way};
use agentguard::pve::container::Config;
use time::macros::datetime;

#[test]
fn only_exact_names_are_ours_and_a_quarantines_is_never_deleted() {
    let cases = [
        ("agentguard-base", Role::Base, true),
        ("agentguard-20260310-120000", Role::Start, true),
        ("agentguard-manual-20260310-120000", Role::Manual, true),
        ("agentguard-quarantine-20260310-120000", Role::Quarantine, false),
        ("agentguard-base2", Role::Other, false),
        ("agentguard-manual-mine", Role::Other, false),
        ("agentguard-20261399-120000", Role::Other, false),
        ("before-upgrade", Role::Other, false),
    ];
    for (name, role, deletable) in cases {
        assert_eq!((Role::of(name), role.is_deletable()), (role, deletable), "{name}");
    }
}

#[test]
fn the_longest_name_fits_proxmoxs_forty_characters() {
    let name = fresh_name(QUARANTINE, &Config::default(), datetime!(2026-03-10 12:00:00 UTC));
    assert!(name.len() <= 40, "{name}");
    assert_eq!(Role::of(&name), Role::Quarantine);
}

#[test]
fn a_newer_snapshot_of_any_volume_is_in_the_way_but_replications_is_not() {
    let volume = |names: &str| Vec::from_iter(names.split(' ').map(String::from));
    let volumes = [volume("old base a __replicate_101-0_1__"), volume("base a daily"), volume("unrelated")];
    assert_eq!(Vec::from_iter(in_the_way("base", &volumes)), ["a", "daily"]);
    assert!(in_the_way("a", &volumes[..1]).is_empty());
}
