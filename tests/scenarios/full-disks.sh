#!/bin/bash
# Fills each file system that agentguard writes to.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

create_flooder 101
guard 101
start 101
stop 101

# fill DIRECTORY: mounts a small, full file system there, until `unmount`.
fill() {
    mkdir -p "$1"
    mount -t tmpfs -o size=64k full "$1"
    cat /dev/zero >"$1/ballast" 2>/dev/null || true
}

step "If the logs and the saved state cannot be written, starts and repairs continue"
fill /var/log/agentguard
fill /var/lib/agentguard
start 101
flooding
logged 'cannot write the log.*No space'
ok nft flush chain netdev agentguard c101_0_to
await_confined 101
stop 101
rm /var/log/agentguard/ballast
start 101
log_shows 101 'start .*LAN blocked'
stop 101
unmount /var/log/agentguard
unmount /var/lib/agentguard
nothing_left 101

step "If /run is full, the start is refused"
ok systemctl stop agentguard
fill /run/agentguard
refused 101 'No space'
fails lxc-start --name 101
unmount /run/agentguard
ok systemctl start agentguard
nothing_left 101

step "If /etc/pve is full, the start is refused and the firewall file stays intact"
before=$(cat /etc/pve/firewall/101.fw)
policy <<<$'[defaults]\nallow = ["10.0.0.20"]'
fill /etc/pve/firewall
rm /etc/pve/firewall/ballast
echo "$before" >/etc/pve/firewall/101.fw
cat /dev/zero >/etc/pve/firewall/ballast 2>/dev/null || true
refused 101 '101.fw: No space'
same "the file" "$(cat /etc/pve/firewall/101.fw)" "$before"
unmount /etc/pve/firewall

step "If the container's storage is full but an earlier snapshot exists, it starts with a warning"
fallocate --length $(($(df --output=avail --block-size=1 /srv/pool | tail -n1) - (100 << 20))) /srv/pool/ballast
sync --file-system /srv/pool
start 101
says 'less than 10% free'
flooding
stop 101
rm /srv/pool/ballast
nothing_leaked
nothing_left 101
