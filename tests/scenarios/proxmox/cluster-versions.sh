#!/bin/bash
# Tests a cluster whose other node has release 0.1.0, and then no agentguard at all.
# needs: cluster release-0.1.0
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/two-nodes.sh
. "$(dirname "$0")/../lib/two-nodes.sh"

apt_on_pve2=(on pve2 env DEBIAN_FRONTEND=noninteractive apt-get --yes --quiet --allow-downgrades)

create 101
start 101
unconfined 101
stop 101
guard 101
start 101
id=$(id_of 101)

step "0.1.0 confines a container that has no newer key in its policy"
ok "${apt_on_pve2[@]}" install /root/old.deb
attempt agentguard doctor
says 'node pve2 has agentguard 0.1.0'
ok pct migrate 101 pve2 --restart
await_boot 101
confined 101
ok on pve2 pct migrate 101 pve1 --restart
await_boot 101
confined 101
same "its id" "$(id_of 101)" "$id"

step "0.1.0 refuses a container whose policy has a newer key"
ok agentguard allow 101 192.168.10.20:11434
stop 101
ok pct migrate 101 pve2
fails on pve2 pct start 101
says 'refusing to start' '[`]id'
holds "CT 101 is down" is_stopped 101

step "Without the package, the container does not start"
ok "${apt_on_pve2[@]}" purge agentguard
attempt agentguard doctor
says 'node pve2 lacks agentguard'
fails on pve2 pct start 101
says 'snippets/agentguard'
holds "CT 101 is down" is_stopped 101

step "Back on pve1, the container has its policy"
ok on pve2 pct migrate 101 pve1
start 101
confined 101
gets_through 101 lan_ollama
