#!/bin/bash
# shellcheck disable=SC2154 # lib/ sets them
# Checks that a container keeps its confinement, identity and quarantine when it migrates to another
# node.
# needs: cluster
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/faults.sh
. "$(dirname "$0")/../lib/faults.sh"
# shellcheck source=../lib/two-nodes.sh
. "$(dirname "$0")/../lib/two-nodes.sh"

step "The guest floods the LAN from its first instruction, on either node"
create_flooder 101
ok pct migrate 101 pve2
ok on pve2 pct start 101
eventually "the flood reaches the LAN from pve2" counted lanhost 0
ok on pve2 pct stop 101
ok on pve2 pct migrate 101 pve1
arrivals watch lanhost flood icmp type echo-request

step "The guarded container leaks nothing during migration"
ok agentguard enable 101
ok agentguard allow 101 192.168.10.20:11434
id=$(id_of 101)
ok pct start 101
flooding
ok pct migrate 101 pve2 --restart
says 'CT 101 is confined'
flooding
holds "pve2 has its rules" has_rules_on pve2 101
holds "pve1 has none" not has_rules_on pve1 101
same "its id" "$(id_of 101)" "$id"
reaches 101 lanhost 192.168.10.20:11434
ok on pve2 agentguard snapshots 101
says agentguard-base
ok on pve2 agentguard log 101
says 'start +LAN blocked'
ok on pve2 pct stop 101
nothing_leaked

step "Each node keeps the names that it has learned, and reports that"
create 102
start 102
unconfined 102
gets_through 102 public_host
ok agentguard enable 102
ok agentguard set 102 --egress learn
fetches 102 http://www.example.org/
ok pct migrate 102 pve2 --restart
await_boot 102
fetches 102 http://api.example.org/
blocked 102 public_host "${everyday_probes[@]}"
ok on pve2 agentguard domains 102
says api.example.org 'other nodes'
omits www.example.org
ok agentguard domains 102
says www.example.org
ok on pve2 pct migrate 102 pve1 --restart
await_boot 102
ok agentguard domains 102 --json
json '.learned == ["www.example.org"]'
ok agentguard set 102 --delete egress

step "A quarantine migrates with the container, and can be released on the other node"
gets_through 102 public_host
ok agentguard quarantine 102
stop 102
ok pct migrate 102 pve2
ok on pve2 pct start 102
says quarantined
eventually "it has an address" quietly address_of 102
blocked 102 public_host lan_http
ok on pve2 agentguard release 102
await_boot 102
confined 102
ok on pve2 pct migrate 102 pve1 --restart
await_boot 102
confined 102
