#!/bin/bash
# Checks that a guest's snapshots never fill an OpenZFS pool, and that a rollback works despite
# newer snapshots.
# needs: vm zfs
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/pools.sh
. "$(dirname "$0")/../lib/pools.sh"
same "the node's kind" "$NODE_KIND" proxmox

ok modprobe zfs
ok vgcreate pve /dev/vdb
ok lvcreate --size 1G --name small pve
# Without compression, the guest's zeros take their full room.
ok zpool create -O compression=off tank /dev/pve/small
ok zfs create tank/data
add_storage 'zfspool: tank' 'pool tank/data'

percent_free() { zfs list -Hp -o used,available tank | awk '{ print int(100 * $2 / ($1 + $2)) }'; }
churn tank percent_free

step "status reports the space that the snapshots use"
held=$(zfs get -Hp -o value usedbysnapshots tank/data/subvol-101-disk-0)
holds "they hold more than one life's work" test "$held" -gt $((100 << 20))
ok agentguard status 101 --json
json ".containers[0].snapshot_bytes / $held | . > 0.99 and . < 1.01"
ok agentguard status
says 'IN SNAPSHOTS' '[0-9] MiB'

step "A snapshot that is unknown to Proxmox blocks the rollback, and is never deleted"
ok zfs snapshot tank/data/subvol-101-disk-0@nightly
exits 1 agentguard rollback 101 --yes
says nightly
ok zfs destroy tank/data/subvol-101-disk-0@nightly

step "A rollback"
rolls_back
