#!/bin/bash
# Checks that a quarantined container is frozen again after Proxmox thaws it for a snapshot or
# backup.
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
same "the node's kind" "$NODE_KIND" proxmox

refreezes() { agentguard log 101 | grep -c 'frozen again'; }
has_refrozen() { [ "$(refreezes)" -gt "$1" ] && is_frozen 101; }

# survives COMMAND...
survives() {
    local before
    before=$(refreezes || true)
    ok "$@"
    eventually "it is frozen again after: $*" has_refrozen "$before"
    blocked 101 public_host
}

create 101 --rootfs pool:0.25
guard 101
start 101
gets_through 101 public_host
ok agentguard quarantine 101

step "Without the service, a snapshot leaves the container thawed"
ok systemctl stop agentguard
ok pct snapshot 101 first
holds "it is thawed" not is_frozen 101
survives systemctl start agentguard

step "A snapshot, and each backup mode that leaves the container running"
survives pct snapshot 101 second
survives vzdump 101 --mode snapshot --dumpdir /var/tmp
survives vzdump 101 --mode suspend --dumpdir /var/tmp
nothing_locked 101

step "After a release, a snapshot leaves the container running"
ok agentguard release 101
ok pct snapshot 101 third
sleep 3
holds "it is thawed" not is_frozen 101
gets_through 101 public_host
