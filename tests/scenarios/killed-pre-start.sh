#!/bin/bash
# Kills pre-start at each of its steps.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
create_flooder 101
guard 101
file=/etc/pve/firewall/101.fw own=$'[RULES]\nOUT DROP -p tcp -dport 25 # mine'
mkdir -p ${file%/*}
echo "$own" >$file
ok agentguard 101 pre-start
# A container without a mark gets a new id each time.
content() { sed 's/ id=[0-9a-f-]* / /' $file; }
whole=$(content)

for ((n = 1; ; n++)); do
    step "At step $n"
    echo "$own" >$file
    kill_in pre-start $n
    sh -c '/var/lib/vz/snippets/agentguard 101 pre-start; true' >/dev/null 2>&1
    restore /usr/lib/agentguard/agentguard-hook
    was_killed || break
    holds "the file is the old one or the new one" test "$(content)" = "$own" -o "$(content)" = "$whole"
    ok agentguard 101 pre-start
    same "the file after the next try" "$(content)" "$whole"
    nothing_locked 101
done
holds "it was killed at many steps, not $n" test $n -gt 20

step "Proxmox treats a killed hook as a refusal, and the next start works"
kill_in pre-start $((n / 2))
fails pct start 101
restore /usr/lib/agentguard/agentguard-hook
holds "CT 101 is down" is_down 101
start 101
flooding
stop 101
nothing_leaked
nothing_left 101
