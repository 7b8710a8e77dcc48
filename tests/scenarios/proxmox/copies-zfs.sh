#!/bin/bash
# Tests `diff`, `cp`, `clone` and `run` on OpenZFS, where copies are linked to a template.
# needs: vm zfs
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/copies.sh
. "$(dirname "$0")/../lib/copies.sh"
# shellcheck source=../lib/pools.sh
. "$(dirname "$0")/../lib/pools.sh"
same "the node's kind" "$NODE_KIND" proxmox

ok modprobe zfs
ok vgcreate pve /dev/vdb
ok lvcreate --size 4G --name whole pve
ok zpool create tank /dev/pve/whole
add_storage 'zfspool: tank' 'pool tank'
works_on tank:0.125 true

templates() { grep --files-with-matches '^template: 1' /etc/pve/lxc/*.conf | wc -l; }

step "The template is renewed with the base, and the old one stays while a copy needs it"
same "templates" "$(templates)" 1
ok agentguard clone 101 110
exits 2 agentguard destroy ct101-base --yes
says 'linked to CT 100.*110'
new_base 101
ok agentguard run 101 -- cat /data/state
says '^later$'
same "templates" "$(templates)" 2
ok agentguard destroy 110 --yes
same "templates" "$(templates)" 1

step "The template is destroyed with its source"
ok agentguard destroy 101 --yes
same "what the pool holds" "$(zfs list -H -t all -o name)" tank
same "sections" "$(grep -s '^\[container' "$policy_file")" ''
