#!/bin/bash
# Tests the Proxmox behaviour that agentguard relies on. The stand-in must pass the same checks as
# Proxmox's own code.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

mkdir -p /var/lib/vz/snippets
cat >/var/lib/vz/snippets/trace <<'SCRIPT'
#!/bin/sh
echo "$2:$(flock --nonblock "/run/lock/lxc/pve-config-$1.lock" echo free || echo held)" >>/tmp/phases
SCRIPT
chmod +x /var/lib/vz/snippets/trace

phases_were() {
    same "hook phases" "$(paste -sd' ' /tmp/phases)" "$1"
    : >/tmp/phases
}

create 101 --net0 "$(on_lan 101),firewall=1"
ok pct snapshot 101 plain
ok pct set 101 --hookscript local:snippets/trace

step "pct holds the config lock through all four phases"
start 101
holds "firewall=1 puts the veth on a bridge of its own" test -e /sys/class/net/fwbr101i0/brif/veth101i0
ok pct shutdown 101
eventually "CT 101 is down" is_down 101
phases_were 'pre-start:held post-start:held pre-stop:held post-stop:held'

step "A reboot from inside runs no phase, and applies pending changes"
start 101
ok pct set 101 --features nesting=1
ok grep -F '[pve:pending]' /etc/pve/lxc/101.conf
reboot_inside 101
exits 1 grep -F '[pve:pending]' /etc/pve/lxc/101.conf
phases_were 'pre-start:held post-start:held'

step "A poweroff from inside runs only post-stop, without holding the lock"
from_inside 101 poweroff
eventually "CT 101 is down" is_down 101
phases_were post-stop:free

step "A clone keeps the hookscript and the firewall file, and destroy deletes that file"
printf '[OPTIONS]\nenable: 1\n' >/etc/pve/firewall/101.fw
ok pct clone 101 102
ok pct config 102
says '^hookscript: local:snippets/trace'
ok test -e /etc/pve/firewall/102.fw
ok pct destroy 102
ok test ! -e /etc/pve/firewall/102.fw

step "A rollback restores the whole config, and leaves the firewall file"
ok pct rollback 101 plain
ok pct config 101
omits 'hookscript|features'
ok test -e /etc/pve/firewall/101.fw
