#!/bin/bash
# Checks that a container is identified by its id across renames, and is distinguished from others
# with the same VMID or files.
# slow: 45 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

create 101 --hostname claude
start 101
gets_through 101 "${everyday_probes[@]}" lan_ollama ten_net public_host
ok agentguard enable 101
ok agentguard allow 101 192.168.10.20:11434 10.0.0.20
id=$(id_of 101)
holds "the section has its id" grep -qx "id = \"$id\"" $policy_file

step "A rename changes nothing"
ok pct set 101 --hostname coder
ok agentguard revoke 101 10.0.0.20
blocked 101 ten_net
ok agentguard quarantine 101
ok agentguard release 101
gets_through 101 lan_ollama
restart 101
ok agentguard rollback 101 --yes
await_boot 101
same "its hostname and id" "$(setting 101 hostname) $(id_of 101)" "claude $id"
gets_through 101 lan_ollama

step "The container keeps its section when the guard is removed and restored, and when its firewall file is deleted"
sed 's/^allow/egress = "learn"\n&/' $policy_file >/tmp/policy
policy </tmp/policy
ok agentguard disable 101
ok agentguard enable 101
same "its id" "$(id_of 101)" "$id"
stop 101
rm /etc/pve/firewall/101.fw
start 101
same "its id" "$(id_of 101)" "$id"
gets_through 101 lan_ollama
blocked 101 public_host ten_net
fetches 101 http://www.example.org/
log_shows 101 'learned +www.example.org'

step "A clone has its own id, and is refused until it is as strict as its source"
stop 101
ok pct clone 101 102 --full 1
refused 102 'copy of CT 101' 'agentguard set 102 --copy-from 101'
ok agentguard set 102 --copy-from 101
start 102
holds "its id is its own" grep -q '^102-' <(id_of 102)
gets_through 102 lan_ollama
blocked 102 public_host
destroy 102

step "The log is kept after the container is destroyed"
ok pct destroy 101
ok agentguard log 101
says 10.0.0.20 www.example.org

step "A new container with the same VMID and hostname inherits nothing"
create 101 --hostname claude
guard 101
ok agentguard log 101
same "its log" "$out" ''
start 101
says 'is ignored.*earlier container' 'internet open'
holds "its id is new" test "$(id_of 101)" != "$id"
blocked 101 lan_ollama
gets_through 101 public_host
ok agentguard log 101
says 'start'
omits '10.0.0.20|www.example.org|quarantine'
ok agentguard domains 101 --json
json '.learned == []'
ok agentguard log 101 --earlier
says 10.0.0.20 quarantine
ok agentguard domains 101 --earlier --json
json '.learned == ["www.example.org"]'

step "The first command that writes the new container's section replaces the old section"
ok agentguard allow 101 10.0.0.20
says "in place of an earlier container's section"
gets_through 101 ten_net public_host
blocked 101 lan_ollama

step "With only the hookscript, no command adds the tag, the Notes or firewall=1"
ok agentguard rollback 101 --yes
await_boot 101
ok agentguard quarantine 101
ok agentguard release 101
same "its tags and Notes" "$(setting 101 tags)$(notes_of 101)" ''
holds "its NIC has no firewall=1" not grep firewall=1 <(setting 101 net0)

step "A section with only a hostname is matched by hostname, until the admin binds it to a container"
policy <<<$'[container.101]\nhostname = "claude"\nallow = ["10.0.0.20", "192.168.10.20:11434"]'
eventually "the edit is in force" status_says 101 '.doors | length == 2'
ok pct set 101 --hostname coder
ok agentguard revoke 101 10.0.0.20
blocked 101 ten_net
stop 101
refused 101 'written for .claude.' 'agentguard set 101 --adopt'
ok agentguard set 101 --adopt
start 101
gets_through 101 lan_ollama
blocked 101 ten_net
destroy 101
ok agentguard set 101 --reset
holds "the section is gone" not grep container.101 $policy_file

step "A section that was written before enable gets the id, and survives disable without a snapshot"
create 101
ok agentguard set 101 --egress none --snapshots off
ok agentguard enable 101
ok pct set 101 --hostname renamed
ok agentguard set 101 --secrets anthropic
ok agentguard disable 101
says 'agentguard set 101 --secrets anthropic'
holds "a hostname grants no secret" not grep anthropic $policy_file
ok agentguard enable 101
ok pct set 101 --hostname again
start 101
blocked 101 public_host
stop 101

step "A copy of a copy does not regain the original id by reusing its VMID"
ok agentguard set 101 --egress internet --allow 192.168.10.20:11434
ok pct clone 101 900 --full 1
has_own_id() { [[ $(id_of 900) == 900-* ]]; }
eventually "the stopped copy has an id of its own" has_own_id
ok pct destroy 101
ok pct clone 900 101 --full 1
ok pct destroy 900
start 101
blocked 101 lan_ollama
destroy 101

step "A snapshot before the first start does not restore the original id either"
create 101
guard 101
ok agentguard snapshot 101 --base
start 101
says 'is ignored.*earlier container'
blocked 101 lan_ollama
destroy 101

step "A template is guarded, and so is each clone of it"
create 110 --net0 "$(on_lan 101)"
ok pct template 110
ok agentguard enable 110
says 'the container is a template'
omits warning
changes_nothing ok agentguard enable 110
for round in first second; do
    ok pct clone 110 111 --full 1
    start 111
    confined 111
    blocked 111 lan_ollama
    ok agentguard allow 111 192.168.10.20:11434
    gets_through 111 lan_ollama
    same "the snapshots of the $round clone" "$(snapshots_of 111)" agentguard-base
    destroy 111
done
