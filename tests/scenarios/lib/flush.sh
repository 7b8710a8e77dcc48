# shellcheck shell=bash disable=SC2154 # checks.sh has $out
# Helpers for the scenarios that flush the ruleset. Source this file after all.sh and service.sh.

# pretend_kernel RELEASE: agentguard selects the layout of its filter as it would on that kernel.
# Call it before the first guarded start.
pretend_kernel() {
    echo "$1" >/run/osrelease
    ok mount --bind /run/osrelease /proc/sys/kernel/osrelease
    # The service has its own /proc mount.
    mkdir -p /run/systemd/system/agentguard.service.d
    printf '[Service]\nBindReadOnlyPaths=/run/osrelease:/proc/sys/kernel/osrelease\n' \
        >/run/systemd/system/agentguard.service.d/release.conf
    ok systemctl daemon-reload
    ok systemctl restart agentguard
}

is_vm() { [ -e /dev/virtio-ports ]; }

# send_datagrams HOST ADDRESS...: sends to port 9101 of each address, until /run/flooding is removed.
# It sends at full speed, except in the VM, where that would starve everything else on the single emulated CPU.
send_datagrams() {
    local pause=0
    ! is_vm || pause=0.2
    # shellcheck disable=SC2016 # Perl's variables
    run_on "$1" timeout 300 perl -MSocket -e 'socket my $socket, PF_INET, SOCK_DGRAM, 0; my $pause = shift;
        my @targets = map { pack_sockaddr_in(9101, inet_aton $_) } @ARGV;
        while (-e "/run/flooding") {
            send $socket, "x", MSG_DONTWAIT, $_ for (@targets) x 10;
            select undef, undef, undef, $pause if $pause;
        }' "$pause" "${@:2}"
}

# flood_during COMMAND...: runs the command while CT 101 and a LAN host flood each other, and CT 101 floods the
# node and the internet. Stores the counts in $to_lan and $to_guest, and whether the node got any
# datagram in $to_node. The node counts with a socket, because a flush would remove a counting rule.
flood_during() {
    local guest_mac senders=() listener
    guest_mac=$(mac_of 101)
    # Without static entries, a failed ARP request would stop the floods before the filter does.
    in-netns-of 101 ip -batch - <<COMMANDS
neighbour replace 192.168.10.20 lladdr $lanhost_mac dev eth0
neighbour replace 192.168.10.5 lladdr $node_mac dev eth0
COMMANDS
    ip -n lanhost neighbour replace 192.168.10.51 lladdr "$guest_mac" dev eth0
    arrivals watch lanhost flood 'udp dport 9101'
    arrivals watch internet flood 'udp dport 9101'
    arrivals watch 101 flood 'udp dport 9101'
    socat -u UDP-RECV:9101,readbytes=1 CREATE:/tmp/to-node &
    listener=$!
    touch /run/flooding
    send_datagrams 101 192.168.10.20 192.168.10.5 198.51.100.10 &
    senders+=($!)
    send_datagrams lanhost 192.168.10.51 &
    senders+=($!)
    eventually "the flood reaches the internet" has_arrived internet
    "$@"
    sleep 0.5
    rm /run/flooding
    wait "${senders[@]}"
    kill $listener 2>/dev/null || true
    wait $listener || true
    to_lan=$(arrivals count lanhost flood) to_guest=$(arrivals count 101 flood) to_node=$(wc -c </tmp/to-node)
    echo "  datagrams: $to_lan to the LAN, $to_guest to the guest, $to_node to the node"
}

has_arrived() { [ "$(arrivals count "$1" flood)" -gt 0 ]; }

leaks_during() {
    flood_during "$@"
    holds "the floods get through" test "$to_lan" -gt 0 -a "$to_guest" -gt 0 -a "$to_node" -gt 0
    seen_open[flood]=1
}

nothing_leaks_during() {
    holds "the floods got through earlier" test -n "${seen_open[flood]:-}"
    flood_during "$@"
    same "datagrams to the LAN, the guest and the node" "$to_lan $to_guest $to_node" '0 0 0'
}

# flush_and_restore COUNT: flushes the ruleset that many times, and loads a saved copy after each.
flush_and_restore() {
    local round
    nft list ruleset >/tmp/saved.nft
    for ((round = 0; round < $1; round++)); do
        nft flush ruleset
        nft --file /tmp/saved.nft
    done
}

flush_and_reload() {
    local port
    for port in 1 2 3; do
        nft flush ruleset
        await_confined 101
        ok agentguard allow 101 10.0.0.20:$port
    done
}

# Runs the service until it has reloaded the rules of CT 101.
repair() {
    ok systemctl start agentguard
    await_confined 101
    ok systemctl stop agentguard
}

await_interlock() { eventually "the interlock is attached" quietly compgen -G '/sys/fs/bpf/agentguard/101/*/agentguard_peer'; }

flush_fails_closed() {
    nothing_leaks_during nft flush ruleset
    repair
}

doctor_finds() {
    attempt agentguard doctor --json
    json "[.findings[].id] | any(. == \"no-interlock\") == $1"
}

# Flushes the rules, and detaches veth101i0 from its bridge. Without the interlock, the node's IP
# stack then receives its frames.
gets_no_frames_through() {
    local destination
    sysctl --quiet --write net.ipv4.conf.{all,veth101i0}.rp_filter=0
    for destination in "$(cat /sys/class/net/veth101i0/address)" ff:ff:ff:ff:ff:ff; do
        same "datagrams at the node, in a frame to $destination" "$(frames_at_node 101 "$destination")" 0
    done
    ok ip link set veth102i0 nomaster
    sysctl --quiet --write net.ipv4.conf.veth102i0.rp_filter=0
    for destination in "$(cat /sys/class/net/veth102i0/address)" ff:ff:ff:ff:ff:ff; do
        same "the same from the unguarded container" "$(frames_at_node 102 "$destination")" 1
    done
    ok ip link set veth102i0 master vmbr0
}

# frames_at_node VMID DESTINATION-MAC: sends the node one datagram, and prints how many arrived.
frames_at_node() {
    arrivals watch pve1 unbridged 'udp dport 9102'
    in-netns-of "$1" forge udp "smac=$(mac_of "$1")" "dmac=$2" "src=$(address_of "$1")" dst=192.168.10.5 dport=9102
    sleep 0.2
    arrivals count pve1 unbridged
}
