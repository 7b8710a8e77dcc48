#!/bin/bash
# Tests a node without quorum, where /etc/pve is read-only.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

# FUSE refuses a remount of the file system, but not of the mount point.
remount_pve() { mount --internal-only --options "remount,$([ "$NODE_KIND" = stand-in ] || echo bind,)$1" /etc/pve; }

create 101
start 101
unconfined 101
create 102
guard 101
guard 102
restart 101
remount_pve ro

step "A start is refused, and the hook reports why"
before=$(node_state)
fails pct start 102
eventually "CT 102 is down" is_down 102
fails agentguard 102 pre-start
says 'quorum'
fails agentguard datacenter allow 192.168.20.30
says 'quorum'
same "the node" "$(node_state)" "$before"
nothing_locked 102

step "A running container stays confined, and can be stopped"
confined 101
stop 101
holds "CT 101 has no rules left" not has_rules 101

step "The container starts once quorum returns"
remount_pve rw
start 102
confined 102
