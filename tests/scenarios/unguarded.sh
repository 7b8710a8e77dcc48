#!/bin/bash
# Checks that faults in agentguard never affect unguarded containers.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

binary=/usr/lib/agentguard/agentguard-hook
create 101
guard 101
create 102

step "The policy file is broken"
policy <<<'this is [not TOML'
refused 101 agentguard.toml
start 102
omits agentguard
unconfined 102
rm $policy_file

step "The binary crashes"
replace $binary 'exit 70'
restart 102
unconfined 102

step "If the binary is missing, only the guarded container fails to start"
rm $binary
restart 102
unconfined 102
fails pct start 101
restore $binary

# A guarded CT 101 is destroyed while the binary and the service are unavailable, so its rules
# remain.
leave_rules_behind() {
    ok systemctl stop agentguard
    start 101
    confined 101
    mv $binary $binary.real
    stop 101
    ok pct destroy 101
    holds "its rules are still there" has_rules 101
    create 101
}

step "A new CT 101 starts despite the old container's rules, while the binary is still missing"
leave_rules_behind
start 101
unconfined 101
online 101
stop 101
restore $binary

step "The same case, with the binary restored"
guard 101
leave_rules_behind
restore $binary
start 101
unconfined 101
online 101

step "If its config is unreadable, a container starts only if it was never guarded"
mount -t tmpfs gone /etc/pve
fails env LXC_NAME=101 /usr/share/agentguard/start-host
ok env LXC_NAME=102 /usr/share/agentguard/start-host
unmount /etc/pve

step "The node's own traffic is unaffected by a guarded container"
guard 102
restart 102
confined 102
ok curl -sS --max-time 10 http://192.168.10.20/
ok ip netns exec admin ssh root@192.168.10.5 true
unconfined 101
