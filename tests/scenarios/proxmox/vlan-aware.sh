#!/bin/bash
# shellcheck disable=SC2154 # lib/ sets them
# Tests tag= and trunks= on a VLAN-aware bridge.
# needs: vm
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/uplinks.sh
. "$(dirname "$0")/../lib/uplinks.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
trunk eno2
bridge_on eno2 vlan_filtering 1
bridge vlan add dev eno2 vid 2-4094

# Apart from the tag, the guard would pass both: one is for the internet, and the other for SSH.
mac=bc:24:11:00:01:01
probe to_vlan_40 101 vlan40 'udp dport 9020' \
    "forge udp smac=$mac dmac=$router_mac vlan=40 src=192.168.10.51 dst=198.51.100.10 dport=9020"
probe from_vlan_40 vlan40 101 'vlan id 40 tcp dport 22' \
    "forge tcp smac=02:00:00:00:40:20 dmac=$mac src=192.168.40.20 dst=192.168.10.51 dport=22"
probes=("${sample_probes[@]}" tagged_frame link_local_frame to_vlan_40 from_vlan_40)
create 101 --net0 "$(static_nic 101 "hwaddr=$mac,tag=30,trunks=40")"

step "With a static address, neither the container's VLAN nor another on its trunk is reachable"
start 101
same "its bridge" "$(master_of veth101i0)" vmbr2
gets_through 101 "${probes[@]}"
guard 101
restart 101
online 101
blocked 101 "${probes[@]}"

step "With DHCP, the gateway is known only from the lease"
stop 101
ok pct set 101 --net0 name=eth0,bridge=vmbr2,tag=30,ip=dhcp
start 101
await_leased_gateway 101
online 101
blocked 101 "${sample_probes[@]}"
verify 0 101
