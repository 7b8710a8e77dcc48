#!/bin/bash
# Checks that a rollback that a replication job would block is refused before the container is
# stopped. The job's target is not a real node, so only the local snapshot of a replication run is
# created.
# needs: vm zfs
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/pools.sh
. "$(dirname "$0")/../lib/pools.sh"

ok zpool create tank /dev/vdb
add_storage 'zfspool: tank' 'pool tank'
create 101 --rootfs tank:0.25
guard 101
start 101
restart 101
newest=$(sed -n 's/^parent: //p;T;q' /etc/pve/lxc/101.conf)
init=$(init_of 101)
printf 'local: 101-0\n\ttarget pve2\n\tsource pve1\n' >/etc/pve/replication.cfg

step "Until the job has run, Proxmox deletes no snapshot"
fails pct delsnapshot 101 "$newest"
says 'needed by replication job'
exits 1 agentguard rollback 101 --yes
says 'replication job 101-0' 'pvesr run --id 101-0'
same "the container's init" "$(init_of 101)" "$init"
nothing_locked 101

step "After the job has run, the rollback works, and reports that the job must run again"
ok zfs snapshot "tank/subvol-101-disk-0@__replicate_101-0_$(date +%s)__"
ok agentguard rollback 101 --yes
says 'back at agentguard-base' 'pvesr run --id 101-0'
await_boot 101
online 101
nothing_locked 101
