#!/bin/bash
# shellcheck disable=SC2154 # lib/ sets them
# Checks that a running container follows changes made on another node to the policy, that node's
# addresses and SDN.
# needs: cluster
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/two-nodes.sh
. "$(dirname "$0")/../lib/two-nodes.sh"

published=/etc/pve/nodes/pve2/agentguard-networks.json

policy <<<$'[defaults]\nsnapshots = "off"'
create 101
start 101
unconfined 101
gets_through 101 lan_ollama public_host
guard 101
restart 101
confined 101

step "The policy is edited on pve2"
printf '[container.101]\nallow = ["192.168.10.20:11434"]\n' | on pve2 tee --append "$policy_file"
eventually "the rules follow" is_open 101 192.168.10.20:11434
gets_through 101 lan_ollama
ok on pve2 sed -i /^allow/d "$policy_file"
eventually "the rules follow" not is_open 101 192.168.10.20:11434
blocked 101 lan_ollama

step "Commands on pve2 change the defaults, but leave a container to its own node"
ok on pve2 agentguard set defaults --deny 203.0.113.10
eventually "the rules follow" not is_open 101 203.0.113.10:80
blocked 101 public_host
ok on pve2 agentguard set defaults --delete deny
eventually "the rules follow" is_open 101 203.0.113.10:80
gets_through 101 public_host
exits 2 on pve2 agentguard allow 101 192.168.10.20:11434
says 'is on node pve1; run this there'
exits 2 on pve2 agentguard set 101 --egress none
says 'is on node pve1; run this there'
ok on pve2 agentguard status
says '101 .*pve1'

step "pve2 gets a public subnet that Proxmox does not know of"
# The router has a route to that subnet, and counts the packets that it forwards.
ip -n router route add 192.0.2.128/28 via 192.168.10.6
ok on pve2 ip address add 192.0.2.129/28 dev vmbr1
ok on pve2 systemctl stop agentguard
ok on pve2 ip address add 192.0.2.145/32 dev vmbr1
ip -n router route add 192.0.2.145 via 192.168.10.6
reaches 101 router 192.0.2.145:22
inside 101 'socat -T2 -u TCP:192.0.2.145:22 -'
says SSH-2
ok on pve2 systemctl start agentguard
eventually "the rules follow" not is_open 101 192.0.2.145:22
cannot_reach 101 router 192.0.2.145:22
exits 1 agentguard explain 101 192.0.2.145:22
says 'an address of node pve2'
exits 1 agentguard explain 101 192.0.2.130:22
says 'on a network of node pve2'
ok on pve2 ip address delete 192.0.2.129/28 dev vmbr1
eventually "the rules follow" is_open 101 192.0.2.130:22
reaches 101 router 192.0.2.130:22
ok on pve2 ip address add 192.0.2.129/28 dev vmbr1
eventually "the rules follow" not is_open 101 192.0.2.130:22
cannot_reach 101 router 192.0.2.130:22

step "Networks behind a tunnel on pve2 still count as the internet"
ok on pve2 ip link add wg0 up type veth peer name wg0p
ok on pve2 ip route add 203.0.113.0/24 dev wg0
ok on pve2 ip address add 192.0.2.146/32 dev wg0
eventually "the rules follow" not is_open 101 192.0.2.146:22
gets_through 101 public_host

step "pve2 rewrites its file only when it needs repair"
echo damaged >$published
eventually "the file is whole" grep -q 192.0.2.145 $published
written=$(stat --format %Y $published)
cannot_reach 101 router 192.0.2.145:22
sleep 7
same "the time of its last write" "$(stat --format %Y $published)" "$written"

step "An SDN subnet and a VXLAN peer are configured on pve2"
reaches 101 internet 198.51.100.12:80
ok on pve2 pvesh create /cluster/sdn/zones --type vxlan --zone far --peers 192.168.10.6,198.51.100.12
ok on pve2 pvesh create /cluster/sdn/vnets --vnet dmz --zone far --tag 100
ok on pve2 pvesh create /cluster/sdn/vnets/dmz/subnets --type subnet --subnet 203.0.113.8/29
eventually "the rules follow" not is_open 101 203.0.113.10:80
blocked 101 public_host
cannot_reach 101 internet 198.51.100.12:80

step "Once applied, they count even while their deletion is pending"
# The first half of `pvesh set /cluster/sdn`. The second would reload the nodes' networks.
ok on pve2 perl -MPVE::Network::SDN -e 'PVE::Cluster::cfs_update(); PVE::Network::SDN::commit_config()'
ok on pve2 rm /etc/pve/sdn/{subnets,vnets,zones}.cfg
restart 101
blocked 101 public_host
cannot_reach 101 internet 198.51.100.12:80
exits 1 agentguard explain 101 203.0.113.10:80
says 'subnet of the SDN zone far'
online 101

step "A purge deletes the node's file"
ok on pve2 env DEBIAN_FRONTEND=noninteractive apt-get --yes --quiet purge agentguard
holds "the file is gone" test ! -e $published
eventually "the rules follow" is_open 101 192.0.2.145:22
