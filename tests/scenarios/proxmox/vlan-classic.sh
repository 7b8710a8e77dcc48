#!/bin/bash
# Tests tag= on an ordinary bridge, for which Proxmox creates a separate VLAN bridge.
# needs: vm
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/uplinks.sh
. "$(dirname "$0")/../lib/uplinks.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
# Proxmox makes a VLAN on a bond, but not on a veth.
trunk eno2
bond eno2
bridge_on bond0
create 101 --net0 "$(static_nic 101 tag=30)"

step "A static address"
start 101
same "its bridge" "$(master_of veth101i0)" vmbr2v30
gets_through 101 "${sample_probes[@]}"
guard 101
restart 101
online 101
blocked 101 "${sample_probes[@]}"

step "With DHCP behind a firewall bridge, the gateway is known only from the lease"
stop 101
# Proxmox makes firewall bridges only once this daemon has chosen iptables.
ok systemctl start pve-firewall
eventually "it has chosen" test -e /run/proxmox-nftables-firewall-force-disable
ok pct set 101 --net0 name=eth0,bridge=vmbr2,tag=30,ip=dhcp,firewall=1
start 101
same "the bridge of its firewall bridge" "$(master_of fwpr101p0)" vmbr2v30
await_leased_gateway 101
online 101
blocked 101 "${sample_probes[@]}"
verify 0 101
