#!/bin/bash
# Tests a container that uses DHCP, on a bridge that is attached to a VLAN.
# needs: vm
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/uplinks.sh
. "$(dirname "$0")/lib/uplinks.sh"

probes=("${routed_probes[@]}" "${wire_probes[@]}" "${forged_probes[@]}" "${inbound_probes[@]}")
trunk eno2
ip link add link eno2 name eno2.30 type vlan id 30
bridge_on eno2.30
create 101 --net0 name=eth0,bridge=vmbr2,ip=dhcp

step "Without the guard, every probe gets through"
start 101
gets_through 101 "${probes[@]}"

step "With the guard, no probe gets through, and the gateway is known only from the lease"
guard 101
restart 101
await_leased_gateway 101
online 101
blocked 101 "${probes[@]}"
verify 0 101
