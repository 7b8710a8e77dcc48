#!/bin/bash
# Checks that a start is refused while the datacenter firewall would lock the admin out.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

cluster_fw=/etc/pve/firewall/cluster.fw
create 101
guard 101
cat >$cluster_fw <<'RULES'
[OPTIONS]
enable: 0

[RULES]
# the printer
IN ACCEPT -source 192.168.10.20 -p tcp -dport 631
RULES
cp $cluster_fw /tmp/original.fw

step "With nobody logged in and the firewall disabled, the container starts"
start 101
stop 101

step "The admin logs in from another subnet, which the firewall would block"
ip netns exec admin ssh root@192.168.10.5 'touch /tmp/logged-in; sleep 300' &
eventually "the admin is logged in" test -e /tmp/logged-in
refused 101 'lock you out' 192.168.20.30 'agentguard datacenter allow 192.168.20.30'
holds "the hook left cluster.fw alone" cmp $cluster_fw /tmp/original.fw
exits 1 agentguard datacenter check --json
json '.enabled == false and .backend == "iptables"'
json '.admins | map([.address, .locked_out, .ssh.state, .web.state]) == [["192.168.20.30", true, "blocked", "blocked"]]'
ok agentguard datacenter check --from 192.168.10.20

step 'lockout = "warn" lets it start, and still says so'
policy <<<'lockout = "warn"'
start 101
says 192.168.20.30
stop 101
rm $policy_file

step "The suggested fix works, and only adds lines"
ok agentguard datacenter allow 192.168.20.30 --dry-run
holds "a dry run left cluster.fw alone" cmp $cluster_fw /tmp/original.fw
ok agentguard datacenter allow 192.168.20.30
exits 1 diff /tmp/original.fw $cluster_fw
says 'ipset management' 192.168.20.30
omits '^<'
cp $cluster_fw /tmp/once.fw
ok agentguard datacenter allow 192.168.20.30
holds "allowing twice changes nothing more" cmp $cluster_fw /tmp/once.fw
ok agentguard datacenter check --from 192.168.10.20
start 101
stop 101

step "Every admin listed in the policy must keep access"
policy <<<'admins = ["192.168.20.30", "10.0.0.20"]'
refused 101 10.0.0.20

step "If /etc/hosts has two addresses, the first determines the local network, not the lowest"
rm $policy_file
echo 'multi on' >/etc/host.conf
echo "10.77.0.1 $(hostname)" >>/etc/hosts
same "the node's addresses" "$(getent ahostsv4 "$(hostname)" | awk '/STREAM/ { print $1 }' | paste -sd' ')" '192.168.10.5 10.77.0.1'
ok agentguard datacenter check --from 192.168.10.30
exits 1 agentguard datacenter check --from 10.77.0.30
