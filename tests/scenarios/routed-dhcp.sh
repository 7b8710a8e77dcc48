#!/bin/bash
# Reloading the rules must not make a DHCP guest behind the node's NAT send its packets to the
# firewall bridge instead of its gateway.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

# The pve-firewall package sets this on a real node.
ok sysctl --quiet --write net.ipv4.conf.all.rp_filter=2
ok dnsmasq --conf-file=/dev/null --user=root --port=0 --interface=vmbr1 --bind-interfaces --no-ping \
    --dhcp-range=10.77.0.100,10.77.0.199,1h --dhcp-option=option:dns-server,192.168.10.1 --dhcp-leasefile=/tmp/leases
gateway_mac=$(cat /sys/class/net/vmbr1/address)

# gateway_is_kept: the guest still has the gateway's MAC address, and reaches the internet.
gateway_is_kept() {
    ok in-netns-of 101 ip neigh show 10.77.0.1
    says "lladdr $gateway_mac"
    gets_through 101 public_host
    # The guest ignores a new MAC address for one second after an update.
    sleep 1.1
}

create 101 --net0 name=eth0,bridge=vmbr1,ip=dhcp,firewall=1
start 101
holds "the NIC has a firewall bridge" test -e /sys/class/net/fwbr101i0
gets_through 101 public_host lan_http
gateway_is_kept

step "Guarding the running container keeps it online"
ok agentguard enable 101
gateway_is_kept
blocked 101 lan_http

step "So does each change of its policy"
for port in 7 8 9; do
    ok agentguard allow 101 "10.0.0.20:$port"
    gateway_is_kept
done
