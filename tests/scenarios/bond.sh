#!/bin/bash
# Tests a container on a bridge whose port is a bond.
# needs: vm
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/uplinks.sh
. "$(dirname "$0")/lib/uplinks.sh"

is_active() { [ "$(cat /sys/class/net/bond0/bonding/active_slave)" = "$1" ]; }

for device in eno2 eno3; do
    uplink $device
    ip -n switch link set $device master lan
done
bond eno2 eno3
bridge_on bond0
eventually "the first link is active" is_active eno2
create 101 --net0 "$(static_nic 101)"

step "The guard blocks the LAN"
start 101
gets_through 101 "${sample_probes[@]}"
guard 101
restart 101
online 101
blocked 101 "${sample_probes[@]}"

step "After a failover, the container is online and still confined"
ok ip -n switch link set eno2 down
eventually "the second link is active" is_active eno3
online 101
blocked 101 "${sample_probes[@]}"
verify 0 101
