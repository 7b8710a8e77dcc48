#!/bin/bash
# Tests the hook's handling of the chained script, the logs and VMID.fw, and its resource use.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

firewall=/etc/pve/firewall/101.fw
cat >/var/lib/vz/snippets/mine.sh <<'SCRIPT'
#!/bin/sh
echo "$1:$2" >>/tmp/phases
[ ! -e /tmp/veto ]
SCRIPT
chmod +x /var/lib/vz/snippets/mine.sh
policy <<'TOML'
[container.101]
chain = "local:snippets/mine.sh"
TOML
cat >$firewall <<'RULES'
[ALIASES]
printer 192.168.10.9

[RULES]
OUT ACCEPT -dest 192.168.10.20 # mine, and too wide
OUT DROP -dest 203.0.113.11 # mine, and narrower
RULES
create 101
start 101
unconfined 101
stop 101
guard 101

step "A start reports what is enforced, and the admin's firewall rules are kept but grant no extra access"
start 101
says 'agentguard.*101'
logged 101
ok cat $firewall
says '^printer 192.168.10.9' '192.168.10.20 .*# mine, and too wide' '203.0.113.11 .*# mine, and narrower' '# .?agentguard' '^enable: 1'
confined 101

step "The chained hookscript runs in every phase"
stop 101
same "its phases" "$(paste -sd' ' /tmp/phases)" '101:pre-start 101:post-start 101:pre-stop 101:post-stop'

step "An unchanged file is not rewritten"
written=$(stat --format '%i %y' $firewall)
sleep 1
start 101
same "VMID.fw's inode and time" "$(stat --format '%i %y' $firewall)" "$written"
stop 101

step "The chained hookscript can still abort a start"
touch /tmp/veto
refused 101 mine.sh

step "A container that the chained hookscript starts is fully guarded"
create 102
guard 102
cat >/var/lib/vz/snippets/mine.sh <<'SCRIPT'
#!/bin/sh
# Calling agentguard for its own container must not loop.
agentguard "$@"
[ "$2" != pre-start ] || pct start 102
SCRIPT
start 101
says 'CT 102 is confined' 'CT 101 is confined'
same "the snapshots of CT 102" "$(snapshots_of 102)" agentguard-base
stop 101
stop 102

step "An unknown phase is ignored"
ok agentguard set 101 --delete chain
policy <<<$'[defaults]\nsnapshots = "off"'
before=$(node_state)
ok agentguard 101 pre-migrate
exits 2 agentguard 101 quarantine
says 'agentguard quarantine 101'
exits 2 agentguard 101 quarantin
exits 2 agentguard 101 pre-start --dry-run
same "the node" "$(node_state)" "$before"

step "Without a snapshot, the hook runs no Perl and uses little memory"
ok strace --follow-forks --trace=execve --output /tmp/trace /var/lib/vz/snippets/agentguard 101 pre-start
ok grep -oP 'execve\("\K[^"]+' /tmp/trace
says '/nft$'
omits 'perl|/pct$|/pvesh$|snapshot-helper'
ok /usr/bin/time --format %M --output /tmp/peak /var/lib/vz/snippets/agentguard 101 pre-start
holds "$(cat /tmp/peak) KiB is under 20 MiB" test "$(cat /tmp/peak)" -lt 20480
