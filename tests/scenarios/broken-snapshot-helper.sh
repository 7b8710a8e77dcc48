#!/bin/bash
# Checks that a container does not start without a snapshot, unless snapshots are best-effort.
# slow: 120 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

helper=/usr/share/agentguard/snapshot-helper
create 101
guard 101
before=$(node_state)

step "The helper fails, and its error message appears in the task log"
replace $helper 'echo "the pool is on fire" >&2; exit 1'
refused 101 snapshot 'the pool is on fire'
same "the node" "$(node_state)" "$before"

step "The helper is missing"
rm $helper
refused 101 snapshot-helper

step "The helper hangs"
replace $helper 'exec sleep 1234'
refused 101 snapshot 'timed out|did not (finish|answer)|within'
holds "the hung helper is gone" not pgrep --full --exact 'sleep 1234'
same "the node" "$(node_state)" "$before"

step "The storage has a snapshot of that name that the config lacks"
replace $helper 'echo "cannot create snapshot: dataset already exists" >&2; exit 1'
refused 101 'agentguard-base that the config lacks'

step "With best-effort, the container starts with a warning about the missing snapshot"
replace $helper 'echo "the pool is on fire" >&2; exit 1'
policy <<<$'[defaults]\nsnapshots = "best-effort"'
start 101
says 'the pool is on fire'
stop 101
rm $policy_file

step "The helper works, but the storage fails"
restore $helper
btrfs=$(command -v btrfs)
replace "$btrfs" "case \"\$*\" in *snapshot*) exit 1 ;; esac; exec $btrfs.real \"\$@\""
refused 101 snapshot
same snapshots "$(snapshots_of 101)" ''

step "The start succeeds once the faults are removed"
restore "$btrfs"
start 101
same snapshots "$(snapshots_of 101)" agentguard-base
