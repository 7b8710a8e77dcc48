#!/bin/bash
# Tests a container behind the node's NAT, and one with a NIC on each bridge.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

step "A routed and masqueraded container reaches the LAN and the node"
create 101 --net0 name=eth0,bridge=vmbr1,ip=10.77.0.51/24,gw=10.77.0.1
start 101
gets_through 101 "${routed_probes[@]}"

step "Once guarded, the container reaches only the internet and its resolver"
guard 101
restart 101
online 101
blocked 101 "${routed_probes[@]}"
ok ssh root@10.77.0.51 hostname
says '^ct101$'

step "Both NICs of a container are filtered"
create 102 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.52/24
start 102
gets_through 102 lan_http second_nic
guard 102
restart 102
online 102
blocked 102 lan_http second_nic

step "A hot-plugged NIC passes no traffic"
create 103
start 103
ok pct set 103 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.53/24
gets_through 103 second_nic
ok pct set 103 --delete net1
guard 103
restart 103
ok pct set 103 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.53/24
online 103
blocked 103 second_nic

step "Stopping one container removes only its own rules"
holds "CT 102 has rules" has_rules 102
stop 102
holds "CT 102 has no rules left" not has_rules 102
confined 101
