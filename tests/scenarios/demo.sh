#!/bin/bash
# The tour that `make demo` shows. It runs as a scenario so that it stays up to date.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

step "An ordinary container reaches the LAN, the router and the node"
create 101
start 101
ok pct exec 101 -- curl -sS --max-time 10 http://192.168.10.20/
unconfined 101
stop 101

step "One line attaches the guard"
guard 101
start 101

step "The internet still works, and nothing arrives on the LAN"
ok pct exec 101 -- curl -sS --max-time 10 https://www.example.org/
says 'hello from internet'
blocked 101 "${everyday_probes[@]}"
verify 0 101

step "The agent wrecks its container, and the admin rolls it back"
ok pct exec 101 -- rm /usr/bin/curl
ok pct listsnapshot 101
ok pct rollback 101 agentguard-base
start 101
ok pct exec 101 -- curl -sS --max-time 10 https://www.example.org/
stop 101

step "A privileged container is refused"
create 102 --unprivileged 0
guard 102
refused 102 unprivileged

step "So is any start while the datacenter firewall would lock the admin out"
policy <<<'admins = ["192.168.20.30"]'
refused 101 'lock you out'
ok agentguard datacenter allow 192.168.20.30
start 101
