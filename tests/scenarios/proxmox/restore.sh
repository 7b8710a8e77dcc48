#!/bin/bash
# Checks that restoring a backup preserves the container's id, and that a restored copy gets a new
# one.
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
same "the node's kind" "$NODE_KIND" proxmox

create 101
start 101
gets_through 101 lan_ollama
ok agentguard enable 101
ok agentguard allow 101 192.168.10.20:11434
id=$(id_of 101)
stop 101
ok vzdump 101 --mode stop --dumpdir /var/tmp
archive=$(echo /var/tmp/vzdump-lxc-101-*.tar)
ok pct destroy 101

step "A backup that is restored under another VMID is a new container"
ok pct restore 102 "$archive" --rootfs pool:0
start 102
holds "its id is its own" grep -q '^102-' <(id_of 102)
blocked 102 lan_ollama
destroy 102

step "Another container uses the VMID temporarily"
create 101
guard 101
start 101
blocked 101 lan_ollama
destroy 101

step "When restored to its original VMID, the container has its ports and its log again"
ok pct restore 101 "$archive" --rootfs pool:0
start 101
same "its id" "$(id_of 101)" "$id"
gets_through 101 lan_ollama
ok agentguard log 101
says 'now in force.*11434'
omits 'blocked .*11434/tcp'
