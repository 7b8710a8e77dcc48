#!/bin/bash
# Tests `diff`, `cp`, `clone` and `run` on LVM-thin.
# needs: vm
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/copies.sh
. "$(dirname "$0")/../lib/copies.sh"
# shellcheck source=../lib/pools.sh
. "$(dirname "$0")/../lib/pools.sh"
same "the node's kind" "$NODE_KIND" proxmox

ok vgcreate pve /dev/vdb
ok lvcreate --thin --size 4G --name data pve
add_storage 'lvmthin: thin' 'vgname pve' 'thinpool data'
works_on thin:0.125 true
