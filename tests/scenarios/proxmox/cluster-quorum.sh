#!/bin/bash
# Splits the cluster, so that neither node has quorum.
# needs: cluster
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/two-nodes.sh
. "$(dirname "$0")/../lib/two-nodes.sh"

is_marked_quarantined() { grep -q 'v1 vmid=.*quarantine=1' "/etc/pve/firewall/$1.fw"; }

policy <<<$'[defaults]\nsnapshots = "off"'
ok on pve2 ip address add 198.51.100.12/32 dev vmbr1
create 101
create 102
start 101
unconfined 101
gets_through 101 public_host
reaches 101 internet 198.51.100.12:80
ok agentguard enable 101
ok agentguard enable 102
eventually "the address of pve2 is local" not is_open 101 198.51.100.12:80

step "A running container stays confined, and nothing can be changed"
split_cluster
confined 101
exits 2 agentguard allow 101 192.168.10.20:80
says quorum
exits 1 agentguard doctor
says quorum 'pve2'
fails pct start 102

step "The container stays confined when pmxcfs and the service start without corosync"
ok systemctl stop corosync
ok systemctl restart --job-mode ignore-requirements pve-cluster
ok systemctl restart agentguard
ok ip address add 203.0.113.10/32 dev vmbr1
eventually "the rules follow this node's network" not is_open 101 203.0.113.10:80
cannot_reach 101 internet 198.51.100.12:80
confined 101
ok systemctl start corosync

step "A quarantine works without quorum"
reaches 101 internet 198.51.100.11:80
ok agentguard quarantine 101
cannot_reach 101 internet 198.51.100.11:80
ok agentguard quarantine 102
holds "the mark could not be written" not is_marked_quarantined 102

step "When quorum returns, the quarantine is recorded for the cluster"
mend_cluster
eventually "the new address is published" grep -q 203.0.113.10 /etc/pve/nodes/pve1/agentguard-networks.json
eventually "the running container's mark has the quarantine" is_marked_quarantined 101
eventually "the stopped container's mark has it" is_marked_quarantined 102
ok pct migrate 102 pve2
ok on pve2 pct start 102
eventually "it has an address" quietly address_of 102
cannot_reach 102 internet 198.51.100.11:80

step "A release on pve2 also applies on pve1"
ok on pve2 agentguard release 102
await_boot 102
ok on pve2 pct migrate 102 pve1 --restart
await_boot 102
confined 102
