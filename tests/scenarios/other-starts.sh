#!/bin/bash
# Tests starts that skip the hookscript, and containers that have lost it.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

create 101
start 101
unconfined 101
stop 101
ok pct snapshot 101 before-the-guard
guard 101
start 101

step "A reboot from inside is confined, even if the rules are missing and the service is stopped"
ok systemctl stop agentguard
delete_rules
reboot_inside 101
confined 101
ok systemctl start agentguard

step "lxc-start"
stop 101
ok lxc-start --name 101
await_boot 101
confined 101
stop 101

step "If Proxmox cannot reach the LXC monitor, it does not wait for a slow start, so post-start waits"
slow=/usr/share/lxc/config/common.conf.d/99-slow.conf
echo "lxc.hook.pre-start = /bin/sh -c 'touch /tmp/mounting; sleep 3'" >$slow
lxc-start --name 101 &
eventually "the start is under way" test -e /tmp/mounting
ok agentguard 101 post-start
says 'is confined'
wait $!
rm $slow
await_boot 101
confined 101
stop 101

step "A clone, with its new MAC"
ok pct clone 101 102
start 102
confined 102
stop 102

step "A rollback to a snapshot from before the guard drops the hookscript, not the guard"
ok pct rollback 101 before-the-guard
ok pct config 101
omits hookscript
start 101
says 'agentguard enable' 'agentguard disable'
confined 101

step "A reboot from inside cannot apply a pending change that a start would refuse"
ok pct set 101 --features mknod=1
from_inside 101 reboot
logged mknod
eventually "CT 101 is down" is_down 101

step "Without the hookscript, the task log still gives the reason"
refused 101 mknod
