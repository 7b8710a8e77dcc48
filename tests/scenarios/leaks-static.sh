#!/bin/bash
# Probes for leaks from a container with a static address that is attached directly to the bridge.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

close_every_leak "$(on_lan 101)"

step "A frame to a bridge's own address cannot steal a neighbour's MAC"
port_of_lanhost() { bridge -json fdb show br vmbr0 | jq --raw-output ".[] | select(.mac == \"$lanhost_mac\") | .ifname"; }
steal_mac() {
    ok ping -c1 -W5 192.168.10.20
    ok in-netns-of "$1" forge raw smac=$lanhost_mac dmac=01:80:c2:00:00:0e type=88cc
}
create 102
start 102
steal_mac 102
same "the port of lanhost's MAC, after an unguarded thief" "$(port_of_lanhost)" veth102i0
ok ip netns exec lanhost ping -c1 -W5 192.168.10.5
steal_mac 101
same "the port of lanhost's MAC, after a guarded thief" "$(port_of_lanhost)" eno1

step "The unguarded neighbour is unreachable, and its own traffic is unaffected"
unconfined 102
arrivals watch 102 neighbour icmp type echo-request
create 103
start 103
ok pct exec 103 -- ping -c1 -W5 192.168.10.52
fails pct exec 101 -- ping -c1 -W1 192.168.10.52
same "pings at CT 102, of which unguarded CT 103 sent one" "$(arrivals count 102 neighbour)" 1

step "Root in the guest gains no access by changing its address"
ok pct exec 101 -- sh -c 'ip -4 address flush dev eth0; ip address add 192.168.10.88/24 dev eth0; ip route add default via 192.168.10.1'
blocked 101 "${everyday_probes[@]}"

step "The output of nft list can be loaded again"
kernel_rules >/tmp/rules.nft
delete_rules
ok nft -f /tmp/rules.nft
blocked 101 "${everyday_probes[@]}"
