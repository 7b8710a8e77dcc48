#!/bin/bash
# `snapshot_interval` takes snapshots of a running container, and a failure never stops it.
# shellcheck disable=SC2016 # the replaced helper expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

helper=/usr/share/agentguard/snapshot-helper

edit_config() {
    local config
    config=$(sed -E "$1" /etc/pve/lxc/101.conf)
    echo "$config" >/etc/pve/lxc/101.conf
}

# Makes every snapshot appear to have been taken two days ago.
age_snapshots() { edit_config "s/^snaptime: .*/snaptime: $(($(date +%s) - 172800))/"; }

interval_snapshots() { grep -oP '^\[\Kagentguard-interval-[0-9-]+' /etc/pve/lxc/101.conf || true; }

# takes_none: runs the service's job, and asserts that the snapshots stay as they are.
takes_none() {
    local before
    before=$(interval_snapshots)
    ok agentguard internal snapshots 101
    same "the scheduled snapshots" "$(interval_snapshots)" "$before"
}

step "Setting the interval"
create 101
guard 101
start 101
init=$(init_of 101)
fails agentguard set 101 --snapshot-interval 24
says 'lacks a unit'
ok agentguard set 101 --snapshot-interval '1 day' --keep 1
ok agentguard status 101
says 'snapshot interval: 1d; the next is due'
takes_none

step "The service takes an overdue snapshot, even if it was down at the time"
age_snapshots
ok systemctl restart agentguard
log_shows 101 'took snapshot agentguard-interval-'
ok flock --wait 30 /run/agentguard/101.command true
# From here on, the scenario starts the job itself.
ok systemctl stop agentguard
first=$(interval_snapshots)
takes_none

step "A backup delays the snapshot without a report"
age_snapshots
edit_config '0,/^arch:/s//lock: backup\narch:/'
takes_none
ok agentguard status 101
says 'scheduled snapshots.*locked \(backup\)'
holds "nothing is logged" not in_log 101 'was not taken'
ok pct unlock 101

step "A failure is reported once, and the container is thawed"
# The helper fails as if it had been killed in the middle of a snapshot.
replace $helper 'for file in /sys/fs/cgroup/lxc/101/ns/cgroup.freeze /sys/fs/cgroup/unified/lxc/101/ns/cgroup.freeze; do
    [ ! -e $file ] || { echo 1 >$file && echo "the storage is offline" >&2; }
done; exit 1'
takes_none
takes_none
restore $helper
same "reports" "$(agentguard log 101 | grep -c 'was not taken.*storage is offline')" 1
holds "mail is queued" grep -q 'storage is offline' /var/lib/agentguard/mail/ct101-storage.txt
ok lxc-attach --name 101 -- true

step "Later attempts succeed, and old snapshots are pruned"
ok agentguard internal snapshots 101
age_snapshots
ok agentguard internal snapshots 101
same "the day's first snapshot" "$(interval_snapshots | head -1)" "$first"
holds "a snapshot was deleted" in_log 101 'and deleted agentguard-interval-'
ok agentguard status 101 --json
json '.containers[0] | .snapshot_interval == 86400 and .snapshot_problem == null'
same "the container's init process" "$(init_of 101)" "$init"
nothing_locked 101

step "A rollback goes to the base, and restarts the interval"
ok agentguard rollback 101 --yes
says 'back at agentguard-base'
await_boot 101
age_snapshots
takes_none
