#!/bin/bash
# Checks that `explain` agrees with real packets, for seeded random policies and targets.
# slow: 65 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/random-traffic.sh
. "$(dirname "$0")/lib/random-traffic.sh"

RANDOM=101
create 101 --net0 "$(on_lan 101),firewall=1"
start 101
prepare_traffic

step "Without the guard every kind of packet arrives"
for host in "${destinations[@]}"; do
    for protocol in tcp udp icmp; do plan_packet out $protocol "$host" 80; done
done
for host in "${!callers[@]}"; do
    for protocol in tcp udp; do plan_packet in $protocol "$host" 80; done
done
send_packets
eventually "they have all arrived" all_arrived
ok agentguard enable 101

step "Under 200 policies, a packet arrives if and only if explain reports its target as open"
# Locking the container avoids an update of the Notes for each policy.
ok pct set 101 --lock mounted
for _ in {1..200}; do
    apply_random_policy
    try_random_packets 3
done
compare 100 agentguard

# The stand-in's firewall reads no rules.
[ "$NODE_KIND" = proxmox ] || exit 0

step "The same holds with the Proxmox firewall enabled, and admin rules in 101.fw and host.fw"
is_applied() { [ "$(pve-firewall status)" = 'Status: enabled/running' ]; }
printf '[OPTIONS]\nenable: 1\n' >$cluster_fw
printf '[RULES]\nIN ACCEPT -p udp -dport 53:81\nIN DROP -p tcp -dport 22\n' >/etc/pve/local/host.fw
ok systemctl start pve-firewall
for _ in {1..5}; do
    random_rules >/etc/pve/firewall/101.fw
    apply_random_policy 192.168.10.5
    eventually "Proxmox has applied the rules" is_applied
    try_random_packets 60
done
compare 30 agentguard guest host
