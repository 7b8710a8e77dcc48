#!/bin/bash
# Checks that a guest's snapshots never fill an LVM-thin pool.
# needs: vm
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/pools.sh
. "$(dirname "$0")/../lib/pools.sh"
same "the node's kind" "$NODE_KIND" proxmox

ok vgcreate --physicalextentsize 1M pve /dev/vdb
ok lvcreate --thin --size 800M --errorwhenfull y --name data pve
add_storage 'lvmthin: thin' 'vgname pve' 'thinpool data'

step "Metadata usage counts, although Proxmox's figures omit it"
ok lvcreate --thin --size 2500M --chunksize 64K --poolmetadatasize 2M --name wide pve
add_storage 'lvmthin: wide' 'vgname pve' 'thinpool wide'
authorize_admin
new=(agentguard create --dry-run --no-verify --template "$template" --storage wide --disk)
ok "${new[@]}" 1
one_line 'the metadata of the thin pool pve/wide' "${new[@]}" 2

percent_free() { lvs --noheadings --options data_percent pve/data | awk '{ print int(100 - $1) }'; }
churn thin percent_free
same "the pool's health" "$(lvs --noheadings --options lv_health_status pve/data | tr -d ' ')" ''

step "A rollback"
rolls_back
