#!/bin/bash
# Checks that no packet reaches the LAN at any time from a container's start to its stop.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

step "The guest floods the LAN and the internet as soon as init runs"
create_flooder 101

step "The guarded container leaks nothing during any kind of start or stop"
guard 101
start 101
flooding
reboot_inside 101
flooding
ok pct reboot 101
flooding
ok pct shutdown 101
eventually "CT 101 is down" is_down 101
start 101
flooding
from_inside 101 poweroff
eventually "CT 101 is down" is_down 101
ok systemctl start pve-container@101
flooding
stop 101
nothing_leaked
