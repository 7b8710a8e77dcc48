#!/bin/bash
# Tests the operations that need Proxmox's own code: backups, restores, and the Proxmox firewall as
# the second layer.
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/faults.sh
. "$(dirname "$0")/../lib/faults.sh"
same "the node's kind" "$NODE_KIND" proxmox

create_flooder 101
ok agentguard enable 101
start 101

step "pct reboot, with a pending change"
ok pct set 101 --features nesting=1
ok pct reboot 101
says 'is confined'
holds "the change is applied" not grep pve:pending /etc/pve/lxc/101.conf
flooding

step "A stop-mode backup restarts the container, confined"
ok vzdump 101 --mode stop --dumpdir /var/tmp
await_confined 101
flooding
nothing_locked 101
archive=$(echo /var/tmp/vzdump-lxc-101-*.tar)

step "A start with a pending change that is refused"
ok pct set 101 --features nesting=1,mknod=1
stop 101
refused 101 mknod
ok pct set 101 --features nesting=1

step "A restore under another VMID is guarded"
ok pct restore 102 "$archive" --rootfs pool:0
start 102
says 'is confined'
flooding
stop 102

step "A privileged restore is refused, and the suggested commands fix it"
ok pct restore 102 "$archive" --rootfs pool:0 --unprivileged 0 --force 1
refused 102 privileged 'pct restore 102'
ok pct restore 102 "$archive" --rootfs pool:0 --unprivileged 1 --force 1
start 102
flooding
stop 102

step "A restored copy of a container with an allowlist does not get unrestricted internet access"
policy <<<$'[container.101]\negress = "allowlist"\ndomains = ["www.example.org"]'
ok pct restore 103 "$archive" --rootfs pool:0
refused 103 'copy of CT 101'

step "With the Proxmox firewall also enabled, names and allow entries work"
echo $'[OPTIONS]\nenable: 1' >/etc/pve/firewall/cluster.fw
ok agentguard allow 101 192.168.10.20:11434
start 101
is_compiled() { grep -q 'veth101i0-OUT.*11434' <<<"$(iptables-save)"; }
eventually "Proxmox has loaded our file" is_compiled
fetches 101 http://www.example.org/
fetches 101 http://192.168.10.20:11434/

step "Proxmox's layer alone blocks the LAN while agentguard's rules are missing"
ok systemctl stop agentguard
remove_filter
flooding
sleep 1
stop 101
nothing_leaked
