#!/bin/bash
# Tests which addresses count as local on networks with tunnels, proxies and ARP suppression.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
create 101
start 101
unconfined 101
ip -n internet address add 198.18.0.7/32 dev eth0
reaches 101 internet 198.18.0.7:80
reaches 101 internet 192.0.2.1:80
stop 101
guard 101

step "A tunnel to a few public networks is local, and one to much of the internet is not"
ip link add wg0 up type veth peer name wg0p
ip link set wg0p up
ip route add 192.0.0.0/9 dev wg0
start 101
cannot_reach 101 internet 192.0.2.1:80
ip route add 176.0.0.0/4 dev wg0
eventually "the rules follow" quietly agentguard explain 101 192.0.2.1:80
reaches 101 internet 192.0.2.1:80
ip link delete wg0

step "A router that resolves names to addresses in 198.18.0.0/15"
cannot_reach 101 internet 198.18.0.7:80
log_shows 101 '198.18.0.7:80/tcp .*transparent proxy'
ok agentguard log 101
ok bash -c "$(grep -m1 -oP '198.18.0.7:80.*to permit: \K.*' <<<"$out")"
reaches 101 internet 198.18.0.7:80
confined 101
stop 101

step "The bridge answers ARP for the gateway, as in EVPN"
uplink=$(bridge -json link | jq --raw-output '.[] | select(.master == "vmbr0") | .ifname' | sed -n 1p)
ok bridge link set dev "$uplink" neigh_suppress on
ok ip neighbour replace 192.168.10.1 lladdr "$router_mac" dev vmbr0 nud permanent
ok ping -c1 192.168.10.1
arrivals watch router asked 'ether daddr ff:ff:ff:ff:ff:ff arp saddr ip 192.168.10.51 arp daddr ip 192.168.10.1'
start 101
confined 101
same "ARP requests that reached the gateway" "$(arrivals count router asked)" 0

step "Networks that another node publishes are local, and this node publishes its own"
published=/etc/pve/nodes/pve2/agentguard-networks.json
is_open() { quietly agentguard explain 101 "$1"; }
for address in 203.0.113.10 198.51.100.11 198.51.100.12; do reaches 101 internet $address:80; done
holds "a node outside a cluster publishes nothing" test ! -e "${published/pve2/pve1}"
cluster_with pve2
echo '{"version": 1, "addresses": ["203.0.113.10"], "networks": []}' >$published
eventually "the rules follow" not is_open 203.0.113.10:80
cannot_reach 101 internet 203.0.113.10:80
exits 1 agentguard explain 101 203.0.113.10:80
says 'an address of node pve2'
ip address add 192.0.2.129/28 dev vmbr1
eventually "its new subnet is published" grep -qs 192.0.2.128/28 "${published/pve2/pve1}"

step "SDN subnets and peers are local"
mkdir -p /etc/pve/sdn
echo '{"subnets": {"ids": {"dmz-198.51.100.12-30": {"type": "subnet"}}}}' >/etc/pve/sdn/.running-config
printf 'vxlan: far\n\tpeers 192.168.10.5,198.51.100.11\n' >/etc/pve/sdn/zones.cfg
eventually "the rules follow" not is_open 198.51.100.11:80
cannot_reach 101 internet 198.51.100.11:80
cannot_reach 101 internet 198.51.100.12:80

step "A damaged file is reported, grants a running container no access, and blocks no start"
cp $published /tmp/published
echo '{"version": 1, "addresses": [], "networks": ["0.0.0.0/0"]}' >$published
ok agentguard allow 101 192.168.10.20:11434
cannot_reach 101 internet 203.0.113.10:80
restart 101
says "$published cannot be used"
confined 101
cannot_reach 101 internet 198.51.100.12:80
ok bash -c "$(agentguard check 101 | grep -o "rm $published")"
ok agentguard check 101
omits 'cannot be used'

step "The file of a node that has left the cluster is ignored"
cp /tmp/published $published
eventually "the rules follow" not is_open 203.0.113.10:80
leave_cluster
eventually "the rules follow" is_open 203.0.113.10:80
reaches 101 internet 203.0.113.10:80
