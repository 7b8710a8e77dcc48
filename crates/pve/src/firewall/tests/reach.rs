//! Tests who can reach the node, and where the back ends differ.

use crate::firewall::Backend::{Iptables, Nftables};
use crate::firewall::ReachState::{Blocked, Open, Unknown};
use crate::firewall::testing::{
    BOTH, NEIGHBOUR, REMOTE, attach, firewall, inputs, net, probe, ssh,
};
use crate::firewall::{Inputs, InterfaceRoute, NodeFirewall, Probe, RemoteAccess};

#[test]
fn ssh_from_another_subnet_under_iptables_and_nftables() {
    let names = "[ALIASES]\nOffice 192.168.20.1/24\n[IPSET admins]\ndc/office\n[group staff]\nIN SSH(ACCEPT)\n";
    let table = [
        ("IN ACCEPT -source dc/OFFICE", Open, Open),
        ("IN ACCEPT -source +dc/admins -p tcp -dport ssh", Open, Open),
        ("IN ACCEPT -source +guest/admins", Blocked, Blocked),
        ("IN ACCEPT -source local_network", Blocked, Blocked),
        ("IN ACCEPT -source 10.0.0.1,192.168.20.30", Open, Open),
        (
            "IN ACCEPT -source 192.168.20.31-192.168.20.50",
            Blocked,
            Blocked,
        ),
        ("IN ACCEPT -source 192.168/16", Open, Unknown),
        ("IN ACCEPT -source ::/0", Blocked, Blocked),
        ("IN ACCEPT -source +sdn/vnet0-all", Unknown, Unknown),
        ("IN ACCEPT -source +sdn/vnet0-all\nIN ACCEPT", Open, Open),
        ("GROUP staff", Open, Open),
        ("GROUP Staff", Blocked, Unknown),
        ("|GROUP staff\n|IN ACCEPT", Blocked, Blocked),
        ("OUT ACCEPT\nFORWARD ACCEPT", Blocked, Blocked),
        ("IN accept", Blocked, Open),
        ("IN ssh(ACCEPT)", Open, Blocked),
        ("IN SSH(ACCEPT) -p tcp -dport 1:100", Blocked, Open),
        ("IN SSH(ACCEPT) -p udp", Blocked, Blocked),
        ("IN ACCEPT -p TCP -dport 80", Blocked, Open),
        ("IN ACCEPT -dport 80", Blocked, Open),
        ("IN ACCEPT -p tcp -dport  22", Blocked, Open),
        ("IN ACCEPT -p tcp -dport www,22", Blocked, Open),
        ("IN ACCEPT -p tcp -dport 20-25", Blocked, Unknown),
        ("IN ACCEPT -p tcp -dport ntp", Unknown, Blocked),
        ("IN ACCEPT -p tcp -dport 022", Unknown, Open),
        ("IN ACCEPT #", Open, Unknown),
        ("IN ACCEPT -p tcp -sport 1024:65535", Unknown, Unknown),
        ("IN ACCEPT -p tcp -sport 1:65535", Open, Open),
        ("IN DROP -p tcp -sport 53", Blocked, Blocked),
        ("IN ACCEPT -i vmbr*", Blocked, Open),
        ("IN ACCEPT -i vmbr+", Blocked, Blocked),
        ("IN ACCEPT -i vmbr0", Unknown, Unknown),
        ("IN ACCEPT -i vmbr0\nGROUP staff -i vmbr1", Open, Open),
        ("IN ACCEPT -i wg0", Blocked, Blocked),
        ("IN ACCEPT -dest 10.0.0.5", Unknown, Unknown),
        ("IN ACCEPT -dest 10.0.0.5,192.168.10.5", Open, Open),
    ];
    for (rules, iptables, nftables) in table {
        let states = BOTH.map(|backend| {
            ssh(
                &firewall(backend, &format!("{names}[RULES]\n{rules}\n")),
                REMOTE,
            )
        });
        assert_eq!(states, [iptables, nftables], "{rules}");
    }
}

#[test]
fn a_known_interface_and_destination_give_a_definite_result() {
    let mut node = inputs(
        Iptables,
        "[RULES]\nIN ACCEPT -i enx0123456789abcdef -dest 10.0.0.5\n",
        "",
    );
    node.altnames = vec![("enx0123456789abcdef".into(), "vmbr1".into())];
    let via = |interface: &str| {
        let destination = Some(net("10.0.0.5").ip());
        NodeFirewall::read(&node).reach(&Probe {
            interface: Some(interface.into()),
            destination,
            ..probe(REMOTE, 22)
        })
    };
    assert_eq!((via("vmbr1").state, via("vmbr1").line), (Open, Some(2)));
    assert_eq!(via("vmbr0").state, Blocked);
}

#[test]
fn sets_differ_in_exceptions_and_the_blacklist() {
    let nested = "[IPSET management]\n!192.168.20.0/24\n192.168.20.30\n";
    assert_eq!(
        BOTH.map(|backend| ssh(&firewall(backend, nested), REMOTE)),
        [Open, Blocked]
    );
    let banned = "[IPSET blacklist]\n192.168.10.40\n[RULES]\nIN ACCEPT\n";
    assert_eq!(
        BOTH.map(|backend| ssh(&firewall(backend, banned), NEIGHBOUR)),
        [Blocked, Open]
    );
    let respelled = "[IPSET management]\n192.168.10.5/24\n";
    assert_eq!(
        BOTH.map(|backend| ssh(&firewall(backend, respelled), NEIGHBOUR)),
        [Unknown, Open]
    );
}

#[test]
fn a_network_is_open_or_blocked_only_as_a_whole() {
    let firewall = firewall(
        Iptables,
        "[IPSET management]\n192.168.20.0/25\n192.168.20.128/25\n!192.168.20.77\n",
    );
    assert_eq!(ssh(&firewall, "192.168.20.96/27"), Open);
    assert_eq!(ssh(&firewall, "192.168.21.0/24"), Blocked);
    let mixed = firewall.reach(&probe("192.168.20.0/24", 22));
    assert_eq!(mixed.state, Unknown);
    assert!(
        mixed.because.contains("192.168.20.77 is blocked"),
        "{mixed:?}"
    );
    assert_eq!(ssh(&firewall, "::ffff:192.168.20.30"), Open);
}

#[test]
fn the_local_network_is_found_as_each_back_end_finds_it() {
    let found = |cluster_fw: &str, change: fn(&mut Inputs)| {
        BOTH.map(|backend| {
            let mut node = inputs(backend, cluster_fw, "");
            change(&mut node);
            let firewall = NodeFirewall::read(&node);
            let networks: Vec<_> = firewall
                .local_network()
                .iter()
                .map(ToString::to_string)
                .collect();
            networks.join(" ")
        })
    };
    assert_eq!(found("", |_| ()), ["192.168.10.0/24"; 2]);
    assert_eq!(
        found("[ALIASES]\nlocal_network 10.0.0.5/24\n", |_| ()),
        ["10.0.0.0/24"; 2]
    );
    assert_eq!(
        found("", |node| node.hostname_addresses.clear()),
        ["127.0.0.0/8", ""]
    );
    let wide = |node: &mut Inputs| {
        node.routes.push(InterfaceRoute {
            network: net("192.168.0.0/16"),
            interface: "wg0".into(),
        })
    };
    assert_eq!(found("", wide), ["192.168.0.0/16", "192.168.10.0/24"]);
    let second = |node: &mut Inputs| node.hostname_addresses.push(net("10.0.0.5").ip());
    assert_eq!(
        found("", second),
        ["192.168.10.0/24", "10.0.0.0/24 192.168.10.0/24"]
    );
}

#[test]
fn back_ends_differ_in_how_they_parse_enable() {
    let on = |backend, line: &str| firewall(backend, &format!("[OPTIONS]\n{line}\n")).enabled();
    assert!(on(Iptables, "enable: 1799999940") && !on(Iptables, "enable: 1799999939"));
    assert!(on(Iptables, "ENABLE:1") && !on(Nftables, "ENABLE:1"));
    assert!(!on(Iptables, "enable: true") && !on(Nftables, "enable: true"));
    assert_eq!(
        firewall(Nftables, "[OPTIONS]\nenable: true\n").skipped()[0].line,
        2
    );
    let absent = Inputs {
        nftables_installed: false,
        ..inputs(Nftables, "", "")
    };
    assert_eq!(NodeFirewall::read(&absent).backend(), Iptables);
}

#[test]
fn tailscale_turns_blocked_into_unknown_for_tailnet_sources() {
    let mut node = inputs(Iptables, "[IPSET management]\n100.64.0.2\n", "");
    assert_eq!(ssh(&NodeFirewall::read(&node), "100.64.0.3"), Blocked);
    attach(&mut node, "tailscale0", "100.64.0.1/32");
    let firewall = NodeFirewall::read(&node);
    assert_eq!(
        ["100.64.0.2", "100.64.0.3", REMOTE].map(|source| ssh(&firewall, source)),
        [Open, Unknown, Blocked]
    );
}

#[test]
fn a_broken_guest_file_stops_nftables() {
    let states = BOTH.map(|backend| {
        let guest_fws = vec![(
            "/etc/pve/firewall/200.fw".into(),
            b"[RULES]\nnonsense\n".into(),
        )];
        ssh(
            &NodeFirewall::read(&Inputs {
                guest_fws,
                ..inputs(backend, "", "")
            }),
            NEIGHBOUR,
        )
    });
    assert_eq!(states, [Open, Unknown]);
}

#[test]
fn a_broken_guest_file_keeps_proxmox_firewall_from_seeing_that_it_is_off() {
    // Only pve-firewall recognises this spelling of the `enable` option.
    let cluster_fw = Some(b"[OPTIONS]\nENABLE: 1\n".into());
    let enabled = ["[RULES]\n", "[RULES]\nnonsense\n"].map(|text| {
        let guest_fws = vec![("/etc/pve/firewall/200.fw".into(), text.into())];
        let cluster_fw = cluster_fw.clone();
        NodeFirewall::read(&Inputs {
            cluster_fw,
            guest_fws,
            ..inputs(Nftables, "", "")
        })
        .enabled()
    });
    assert_eq!(enabled, [false, true]);
}

#[test]
fn older_releases_of_proxmox_firewall() {
    let table = [
        ("", Open),
        ("[IPSET management]\n192.168.20.30\n", Blocked),
        ("[ALIASES]\nlocal_network 10.0.0.0/24\n", Open),
        ("[IPSET other]\n10.0.0.0/8\n10.0.0.9\n", Unknown),
        (
            "[IPSET other]\n[RULES]\nIN ACCEPT -source +other\n",
            Unknown,
        ),
        ("[RULES]\nIN ACCEPT -source dc/nonesuch\n", Unknown),
        ("[RULES]\nIN ACCEPT # see #12\n", Unknown),
    ];
    for (cluster_fw, state) in table {
        let read = |backend| {
            NodeFirewall::read(&Inputs {
                nftables_version: Some([0, 7, 1]),
                ..inputs(backend, cluster_fw, "")
            })
        };
        assert_eq!(ssh(&read(Nftables), NEIGHBOUR), state, "{cluster_fw}");
        assert_ne!(ssh(&read(Iptables), NEIGHBOUR), Unknown, "{cluster_fw}");
        assert_ne!(
            ssh(&firewall(Nftables, cluster_fw), NEIGHBOUR),
            Unknown,
            "{cluster_fw}"
        );
    }
}

#[test]
fn remote_access_depends_on_the_rules() {
    let table = [
        ("", RemoteAccess::Yes),
        ("IN DROP", RemoteAccess::No),
        (
            "IN ACCEPT -source 127.0.0.1,192.168.10.5,224.0.0.1\nIN ACCEPT -source ::/0\nIN DROP",
            RemoteAccess::No,
        ),
        ("IN ACCEPT -i wg0\nIN DROP", RemoteAccess::No),
        (
            "IN ACCEPT -i vmbr1 -source 203.0.113.7\nIN DROP",
            RemoteAccess::Yes,
        ),
        (
            "IN ACCEPT -source +sdn/vnet0-all\nIN DROP",
            RemoteAccess::Unknown,
        ),
    ];
    for (rules, entry) in table {
        assert_eq!(
            firewall(Iptables, &format!("[RULES]\n{rules}\n")).remote_access(&[22, 8006]),
            entry,
            "{rules}"
        );
    }
}
