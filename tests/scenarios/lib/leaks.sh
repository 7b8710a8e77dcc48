# shellcheck shell=bash disable=SC2154 # probes.sh has the lists
# The test sequence that the leaks-* scenarios share.

# close_every_leak NET0: probes CT 101 with this NIC, first unguarded and then guarded.
close_every_leak() {
    local probes=("${routed_probes[@]}" "${wire_probes[@]}" "${forged_probes[@]}" "${inbound_probes[@]}" via_ifb)
    create 101 --net0 "$1"

    step "Without the guard, every probe gets through"
    start 101
    gets_through 101 "${probes[@]}"
    stop 101

    step "With the guard, no probe gets through, although the datacenter firewall is disabled"
    guard 101
    start 101
    online 101
    blocked 101 "${probes[@]}"

    step "UDP replies come back, and the admin can log in"
    ok pct exec 101 -- sh -c 'echo echoed | socat -t1 - UDP:198.51.100.11:7'
    says echoed
    ok ip netns exec admin ssh "root@$(address_of 101)" hostname
    says '^ct101$'
}
