#!/bin/bash
# Checks that verify fails whenever the guest is offline, and reports a cause whose fix brings it
# online.
# slow: 110 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/networks.sh
. "$(dirname "$0")/lib/networks.sh"

in_guest() { ok lxc-attach --name 101 -- sh -ec "PATH=/usr/sbin:/usr/bin; $1"; }

fails_with() {
    holds "the guest is offline" not can_fetch 101 www.example.org
    verify 1 101 --json
    json "[.findings[].id] == [\"$1\"]"
}

works() {
    holds "the guest is online" can_fetch 101 www.example.org
    verify 0 101 --json
    json '.findings == []'
}

is_mended() {
    fails_with "$1"
    follow_fix "$1"
    works
}

policy <<<$'[defaults]\nsnapshots = "off"'
create 101 --net0 name=eth0,bridge=vmbr0,ip=192.168.10.51/24
guard 101
start 101

step "No default route"
is_mended no-route

step "Another address, and another gateway"
in_guest 'ip address flush dev eth0; ip address add 192.168.10.77/24 dev eth0; ip route add default via 192.168.10.1'
is_mended guest-address
in_guest 'ip route replace default via 192.168.10.20'
is_mended other-gateway

step "A blocked resolver, configured through a symbolic link inside the guest"
in_guest 'echo nameserver 192.168.10.20 >/run/resolv.conf; ln -sf /run/resolv.conf /etc/resolv.conf'
is_mended resolver-blocked
json 'any(.probes[]; .detail == "198.51.100.10, from 192.168.10.20")'

step "A link to a file that exists only on the node, or a pipe, yields no resolver"
echo 'nameserver 192.168.10.1' >/run/only-on-the-node
for make in 'ln -s ../../../../run/only-on-the-node' mkfifo; do
    in_guest "rm /etc/resolv.conf; $make /etc/resolv.conf"
    verify 1 101
    says 'resolver 127.0.0.1 gives no answer'
done

step "A stub resolver on loopback"
ok agentguard set 101 --dns 192.168.10.20
in_guest 'rm /etc/resolv.conf; echo nameserver 127.0.0.53 >/etc/resolv.conf'
ok in-netns-of 101 dnsmasq --conf-file=/dev/null --user=root --no-resolv --no-hosts --cache-size=0 \
    --listen-address=127.0.0.53 --bind-interfaces --server=192.168.10.1 --pid-file=/run/stub.pid
is_mended resolver-blocked
kill "$(cat /run/stub.pid)"
in_guest 'echo nameserver 192.168.10.1 >/etc/resolv.conf'

step "Names that resolve to addresses in 198.18.0.0/15"
ip -n internet address add 198.18.0.7/32 dev eth0
dns-record www.example.org 198.18.0.7
is_mended fake-addresses
dns-record www.example.org 198.51.100.10

step "Another firewall drops the packets that the node forwards"
drop_forwarded
attempt agentguard doctor --json
found forward-drop
is_mended forward-drop
attempt agentguard doctor
omits 'forwarded packets'
pass_forwarded

step "A resolver that the node cannot reach, whether or not the test name is listed"
ok agentguard set 101 --egress allowlist --domains api.example.org --dns 192.168.10.99
verify 1 101 --json
found resolver-silent '.message | contains("192.168.10.99")'
ok agentguard allow 101 www.example.org
is_mended resolver-silent
ok agentguard set 101 --delete egress --delete domains --delete dns

step "DHCP on a static NIC"
in_guest 'ip address flush dev eth0; timeout 2 dhclient -1 -d eth0 || true'
is_mended dhcp-on-static

step "firewall=1 behind the node's NAT"
stop 101
sysctl --quiet --write net.bridge.bridge-nf-call-iptables=1
ok pct set 101 --net0 name=eth0,bridge=vmbr1,ip=10.77.0.51/24,gw=10.77.0.1,firewall=1
start 101
fails_with nat
# The stand-in has no iptables.
ok nft 'add table ip raw; add chain ip raw PREROUTING { type filter hook prerouting priority raw; };
    add rule ip raw PREROUTING iifname "fwbr*" ct zone set 1'
works
