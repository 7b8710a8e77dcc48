#!/bin/bash
# Checks that verify passes only on the evidence of its own probes.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

create 101
start 101
unconfined 101

step "verify passes on a confined container, without any tool in the guest"
guard 101
restart 101
ok pct exec 101 -- rm /usr/bin/curl /usr/bin/dig /usr/bin/ping /usr/bin/socat
arrivals watch lanhost verify ip saddr 192.168.10.51
arrivals watch internet verify tcp dport 443
verify 0 101
says 198.51.100.10 www.example.org 192.168.10.20 192.168.10.1 8006 IPv6 blocked
omits inconclusive
same "its packets at the LAN host" "$(arrivals count lanhost verify)" 0
holds "its HTTPS probe arrived" test "$(arrivals count internet verify)" -gt 0
verify 0 101 --json
json '.passed and .findings == []'

step "The probes are not logged or counted as the guest's traffic"
ok agentguard log 101
omits '192.168.10.20|8006'
counted() { for set in denied forged; do nft list set netdev agentguard $set; done | grep -c veth101i0; }
same "counters of CT 101" "$(counted)" 0
blocked 101 lan_http
ok agentguard log 101
says '192.168.10.20:80'
same "counters of CT 101 after a packet of its own" "$(counted)" 1

step "verify fails if the internet is unreachable"
ip -n internet link set eth0 down
verify 1 101
ip -n internet link set eth0 up

step "verify fails if the rules are missing"
ok systemctl stop agentguard
remove_filter
unconfined 101
verify 1 101

step "A timeout that agentguard's rules did not cause is inconclusive"
ok nft 'add table bridge other; add chain bridge other in { type filter hook prerouting priority 0; };
    add rule bridge other in ip daddr 192.168.10.0/24 th dport != 53 drop'
verify 1 101
says inconclusive

step "verify cannot run on a stopped container"
stop 101
verify 2 101
says 'not running|stopped'
