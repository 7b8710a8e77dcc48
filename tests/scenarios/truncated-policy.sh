#!/bin/bash
# Checks that an emptied or truncated policy file never gives a container more access.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/advice.sh
. "$(dirname "$0")/lib/advice.sh"

is_strict() {
    holds "the last good rules are in force" status_says 101 '.egress == "strict" and .domains == ["www.example.org"]'
    blocked 101 public_host
}

# follow_fix NUMBER: runs that command of the finding's fix.
follow_fix() { ok sh -c "$(commands_in "$(findings_of policy-truncated check 101)" | sed -n "$1p")"; }

policy <<<$'[defaults]\nsnapshots = "off"'
create 101
create 102
start 101
gets_through 101 public_host lan_ollama
ok agentguard enable 101 102
ok agentguard set 101 --egress strict --domains www.example.org --allow 192.168.10.20:11434
good=$(cat $policy_file)

step "An emptied file keeps the last good rules, and is reported"
: >$policy_file
logged 'CT 101: the container keeps its last good rules.*emptied or truncated'
log_shows 101 'policy .*truncated'
mailed 'emptied or truncated'
is_strict
fetches 101 https://www.example.org/
holds "the status shows it" status_says 101 '.kernel == "outdated"'
exits 1 agentguard doctor --json
found policy-truncated

step "The last good rules survive a restart of the service, and other commands"
ok systemctl restart agentguard
ok agentguard set 102 --keep 3
ok agentguard allow 102 10.0.0.20
ok agentguard set defaults --keep 4
exits 1 agentguard set 101 --keep 2
exits 1 agentguard allow 101 10.0.0.20
exits 1 agentguard enable 101
ok agentguard revoke 101 192.168.10.20:11434
ok agentguard exec 101 -- true
is_strict
blocked 101 lan_ollama

step "The first fix restores the lost settings, but not the revoked entry"
follow_fix 1
await_confined 101
is_strict
blocked 101 lan_ollama
holds "later changes stay" grep -q 10.0.0.20 $policy_file

step "Truncation, NUL bytes or deletion prevent the next start, even without the service"
ok systemctl stop agentguard
policy <<<"$good"
restart 101
sed -i '/^egress/,$d' $policy_file
from_inside 101 reboot
logged 'refusing to start CT 101'
eventually "CT 101 is down" is_down 101
refused 101 truncated 'egress. in .container.101'
head -c 4096 /dev/zero >$policy_file
refused 101 'NUL bytes'
exits 2 agentguard set defaults --restore
rm $policy_file
refused 101 truncated
ok agentguard set defaults --restore
ok systemctl start agentguard
start 101
is_strict

step "A deliberate change still grants access"
for change in 'follow_fix 2' 'ok agentguard set 101 --egress internet' 'ok agentguard set 101 --reset' \
    "section 'egress = \"internet\"'"; do
    ok agentguard set 101 --egress strict
    : >$policy_file
    exits 1 agentguard check 101
    eval "$change"
    eventually "it has the internet" status_says 101 '.egress == "internet" and .kernel == "confined"'
done
gets_through 101 public_host

step "Deleting a line other than the last also counts as deliberate"
section 'egress = "none"' 'keep = 2'
eventually "it has no internet" status_says 101 '.egress == "none"'
section 'keep = 2'
eventually "it has the internet" status_says 101 '.egress == "internet"'

step "The deleted section of a destroyed container is forgotten"
ok agentguard set 102 --egress none
sed -i '/^\[container.102\]/,$d' $policy_file
exits 1 agentguard check 102
ok pct destroy 102
eventually "the history has dropped it" not grep -q container.102 $policy_history
ok agentguard set defaults --restore
says 'lost no settings'

step "A damaged history is an error that includes a fix"
echo '{' >$policy_history
exits 1 agentguard check 101
says "rm $policy_history"
exits 2 agentguard set defaults --restore
says damaged
ok agentguard revoke 101 --inbound 22
rm $policy_history
ok agentguard check 101
