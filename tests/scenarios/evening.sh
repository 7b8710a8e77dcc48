#!/bin/bash
# Tests a typical admin session, from `create` to `disable`.
# slow: 35 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"

step "An agent has been running in CT 101, with access to the whole LAN"
authorize_admin
create 101 --description 'Ask Kim before deleting.' --tags work
start 101
gets_through 101 "${everyday_probes[@]}" lan_ollama public_host in_3000_from_lan in_3000_from_admin
connect old_lan 101 socat - TCP:192.168.10.20:7

step "One command creates a sandbox, verifies it, and prints how to log in"
ok "${create_sandbox[@]}" --hostname claude
says 'CT 100 is running, and guarded' 'passed all [0-9]+ probes'
address=$(address_of 100)
same "its last line" "${out##*$'\n'}" "ssh root@$address"
ok ip netns exec admin ssh "root@$address" hostname
says '^claude$'
confined 100
same "its snapshots" "$(snapshots_of 100)" agentguard-base

step "The existing container is confined while it runs, including its open connection"
init=$(init_of 101)
ok agentguard enable 101
is_cut old_lan
confined 101
same "its first process" "$(init_of 101)" "$init"
ok agentguard status
says '^100 +claude +running +confined' '^101 +ct101 +running +confined'

step "The Notes show the guard's status next to the admin's own text"
same "the tags" "$(setting 100 tags) $(setting 101 tags)" 'agentguard agentguard;work'
notes_say 101 '^Ask Kim before deleting\.$'
notes_say 101 'Guarded by agentguard'
holds "every rule has a comment" not grep -P '^(IN|OUT) (?!.*# \[agentguard\] \w)' /etc/pve/firewall/100.fw

step "The agent is allowed to reach Ollama on the LAN, and nothing else"
connect login admin ssh "root@$address" sh
exits 1 agentguard explain 100 192.168.10.20:11434
says 'is blocked' 'no .allow. entry'
blocked 100 lan_ollama
ok agentguard allow 100 192.168.10.20:11434
ok pct exec 100 -- curl -sS --max-time 10 http://192.168.10.20:11434/
says 'hello from lanhost'
ok agentguard explain 100 192.168.10.20:11434
notes_say 100 'LAN: .192.168.10.20:11434'
confined 100
blocked 101 lan_ollama

step "The agent's development server is opened to the admin's network"
ok agentguard allow 100 --inbound '3000 from 192.168.20.0/24'
gets_through 100 in_3000_from_admin
blocked 100 in_3000_from_lan

step "Revoking an entry drops its connection, and the admin's session continues"
ok agentguard allow 100 192.168.10.20:7/tcp
connect door 100 socat - TCP:192.168.10.20:7
connect download 100 socat - TCP:198.51.100.10:7
ok agentguard revoke 100 192.168.10.20:7/tcp
is_cut door
carries login
carries download
ok agentguard status 100 --json
json '.containers[0] | .doors == ["192.168.10.20:11434"] and .blocked.denied > 0'

step "After tools are installed, the current state becomes the base"
ok pct exec 100 -- touch /root/tools
ok agentguard snapshot 100 --base --yes
same "its snapshots" "$(snapshots_of 100)" agentguard-base

step "A rollback undoes the agent's changes"
ok pct exec 100 -- mv /root/tools /root/mess
ok agentguard rollback 100 --yes
await_boot 100
ok pct exec 100 -- ls /root
says tools
omits mess
confined 100
gets_through 100 lan_ollama
same "its snapshots" "$(snapshots_of 100)" agentguard-base

step "The container is quarantined"
connect upload 100 socat - TCP:198.51.100.10:7
ok agentguard quarantine 100
omits warning
is_cut upload
holds "it is frozen" is_frozen 100
blocked 100 public_host lan_ollama in_3000_from_admin
notes_say 100 Quarantined
ok agentguard snapshots 100
says 'agentguard-quarantine-[0-9-]+ .* quarantine +agentguard: quarantined'
online 101

step "Proxmox can still snapshot the container for a backup, and it stays isolated"
ok pct snapshot 100 nightly
blocked 100 public_host

step "The quarantine persists across a restart, and overrides the policy's entries"
stop 100
# Without network access, `start` would wait for a lease.
ok pct set 100 --net0 "$(setting 100 net0 | sed 's|ip=dhcp|ip=192.168.10.50/24,gw=192.168.10.1|')"
start 100
says quarantined
blocked 100 public_host lan_ollama in_3000_from_admin
reboot_inside 100
blocked 100 public_host lan_ollama in_3000_from_admin
ok agentguard status
says '^100 +claude +quarantined +cut-off'

step "The container is released"
ok agentguard release 100
confined 100
gets_through 100 lan_ollama
notes_omit 100 Quarantined
ok agentguard doctor

step "The guard is removed from the existing container, which keeps its snapshot"
ok agentguard disable 101
unconfined 101
same "its hookscript and tags" "$(setting 101 hookscript)$(setting 101 tags)" work
same "its Notes" "$(notes_of 101)" 'Ask Kim before deleting.'
holds "its firewall file is gone" test ! -e /etc/pve/firewall/101.fw
same "its snapshots" "$(snapshots_of 101)" agentguard-base
restart 101
unconfined 101
confined 100
nothing_locked 100
nothing_locked 101
