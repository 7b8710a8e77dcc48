#!/bin/bash
# Checks that the suggested commands for moving a container with snapshots off LVM-thin work as
# printed.
# needs: vm zfs
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/advice.sh
. "$(dirname "$0")/../lib/advice.sh"
# shellcheck source=../lib/cluster.sh
. "$(dirname "$0")/../lib/cluster.sh"
# shellcheck source=../lib/pools.sh
. "$(dirname "$0")/../lib/pools.sh"
same "the node's kind" "$NODE_KIND" proxmox

ok modprobe zfs
ok vgcreate pve /dev/vdb
ok lvcreate --thin --size 1G --name data pve
ok lvcreate --size 1G --name other pve
ok zpool create tank /dev/pve/other
add_storage 'lvmthin: thin' 'vgname pve' 'thinpool data'
add_storage 'zfspool: tank' 'pool tank'

create 101 --rootfs thin:0.125
ok agentguard enable 101
ok pct snapshot 101 mine
fails pct move-volume 101 rootfs tank --delete 1
says snapshots

cluster_with pve2
findings=$(findings_of migration doctor)
leave_cluster
# shellcheck disable=SC2016 # the inner shell expands it
ok bash -c 'echo y | SHELL=/bin/bash script --quiet --return --command "$0" /dev/null' \
    "$(commands_in "$findings" | grep move-volume)"
ok grep '^rootfs: tank:' /etc/pve/lxc/101.conf
start 101
says 'took snapshot agentguard-base'
