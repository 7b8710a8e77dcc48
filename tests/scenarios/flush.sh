#!/bin/bash
# Checks that flushing the node's ruleset lets no packet through. This scenario also runs in the VM.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/flush.sh
. "$(dirname "$0")/lib/flush.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
create 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
start 101
leaks_during true
gets_through 101 via_ifb second_nic second_nic_inbound
ok pct set 101 --delete net1
guard 101
restart 101

step "With no process running, no packet passes, and a saved ruleset loads and works"
ok systemctl stop agentguard
nothing_leaks_during flush_and_restore "$(if is_vm; then echo 1; else echo 20; fi)"
online 101

step "A hot-plugged NIC gets the interlock without the service"
ok pct set 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
in-netns-of 101 ip neighbour replace 10.77.0.1 lladdr "$(node_mac_beside 10.77.0.51)" dev eth1
blocked 101 second_nic second_nic_inbound
# Only the VM runs udev. Elsewhere the test runs the command of its rule.
if is_vm; then ok udevadm settle; else ok agentguard internal interlock veth101i1; fi
same "the programs on the new veth" "$(find /sys/fs/bpf/agentguard/101/veth101i1-* -type f | wc -l)" 3

step "The interlock holds with firewall=1, and with the tc commands that Proxmox runs for rate="
ok pct set 101 --net0 "$(pct config 101 | sed -n 's/^net0: //p'),firewall=1"
ok tc qdisc add dev veth101i0 handle ffff: ingress
ok tc qdisc delete dev veth101i0 ingress
ok tc qdisc add dev veth101i0 root handle 1: htb default 1
ok tc class add dev veth101i0 parent 1: classid 1:1 htb rate 1000000bps burst 1048576b
ok tc qdisc add dev veth101i0 handle ffff: ingress
# Only the VM's kernel is known to have the policer.
! is_vm || ok tc filter add dev veth101i0 parent ffff: prio 50 basic police rate 1000000bps burst 1048576b mtu 64kb drop
nothing_leaks_during nft flush ruleset
blocked 101 via_ifb second_nic second_nic_inbound
if is_vm; then
    ok tc -statistics filter show dev veth101i0 parent ffff:
    says 'Sent [1-9][0-9]* bytes'
fi
