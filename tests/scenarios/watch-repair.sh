#!/bin/bash
# Checks that the service restores rules that were removed or damaged.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

step "The package starts the service before the guests"
ok systemctl is-enabled agentguard
ok systemctl is-active agentguard
ok systemctl show --property Before agentguard
says pve-guests.service
exits 2 agentguard watch
says 'already running'

policy <<<$'[defaults]\nsnapshots = "off"'
create 101
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
unconfined 101
guard 101
restart 101
guard 102
start 102
confined 102
rules=$(rule_lines)
holds "a start is no repair" not in_log 101 repair

step "Each kind of damage"
for damage in \
    'flush chain netdev agentguard c101_0_from' \
    "insert rule netdev agentguard c101_0_sent accept" \
    'insert rule netdev agentguard c101_0 accept' \
    'flush chain netdev agentguard c101_0' \
    'flush chain netdev agentguard c101_0_egress' \
    'flush map bridge agentguard from_ct' \
    'delete element bridge agentguard to_ct { "veth101i0" }' \
    "delete element netdev agentguard private { 192.168.0.0/16 }" \
    "add table netdev agentguard { flags dormant; }" \
    'delete table inet agentguard'; do
    ok nft "$damage"
    eventually "the rules are back" rules_are "$rules"
    await_confined 101
done
confined 101

step "After a flush with no DHCP server responding, the lease is restored from the saved copy"
ip netns exec router nft 'add table ip mute; add chain ip mute in { type filter hook input priority 0; }; add rule ip mute in udp dport 67 drop'
ok nft flush ruleset
eventually "the rules are back" rules_are "$rules"
confined 102
confined 101
ip netns exec router nft delete table ip mute
log_shows 102 'repair .*have been restored'

step "Root receives a single mail for all of these repairs"
mailed 'CT 101: the container.s kernel rules were changed'
same "mails" "$(mails_sent)" 1

step "A saved ruleset loads again"
nft list ruleset >/tmp/saved.nft
ok nft "flush ruleset; include \"/tmp/saved.nft\""
await_confined 101
confined 102

step "If nft is also broken, the NICs are taken down until it works"
replace /usr/sbin/nft 'echo "Error: out of cheese" >&2; exit 1'
ok /usr/sbin/nft.real flush ruleset
is_up() { grep -q ',UP' <<<"$(ip link show "$1")"; }
eventually "the veth is down" not is_up veth101i0
ok systemctl restart agentguard
restore /usr/sbin/nft
eventually "the veth is up" is_up veth101i0
confined 101

step "Stopping the service grants no access, and a start works without it"
ok systemctl stop agentguard
confined 101
restart 102
confined 102
ok agentguard status
says 'service is not running'

step "Rules that were flushed meanwhile are restored when the service starts"
delete_rules
blocked 101 "${everyday_probes[@]}"
ok systemctl start agentguard
await_confined 101
confined 101
confined 102

step "The service removes rules that a stop left behind"
ok pct set 102 --delete hookscript
stop 102
eventually "CT 102 has no rules left" not has_rules 102
confined 101
