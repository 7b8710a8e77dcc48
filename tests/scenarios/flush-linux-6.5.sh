#!/bin/bash
# Tests the layout for kernels without the interlock. The bridge hooks block every leak, and the
# service blocks the LAN after a flush.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/flush.sh
. "$(dirname "$0")/lib/flush.sh"

pretend_kernel 6.5.13-6-pve
close_every_leak name=eth0,bridge=vmbr0,ip=dhcp
ok nft list chain bridge agentguard c101_0_from
doctor_finds true
says 'needs Linux 6.7'

step "A saved ruleset loads again"
flush_and_restore 1
await_confined 101
confined 101

step "After a flush, the LAN is blocked before nft runs, and only for guarded containers"
create 103
start 103
# shellcheck disable=SC2016 # the script expands it
replace /usr/sbin/nft 'case $* in "-f -") [ "$(cat /proc/$PPID/comm)" != agentguard ] || until [ -e /run/go ]; do sleep 0.1; done ;; esac
exec /usr/sbin/nft.real "$@"'
ok nft flush ruleset
eventually "the shutter is down" quietly nft list table bridge agentguard_shutter
blocked 101 lan_ping
holds "the rules are not back yet" not has_rules 101
gets_through 103 lan_ping
touch /run/go
await_confined 101
restore /usr/sbin/nft
holds "the shutter is gone" not grep -q shutter <<<"$(nft list tables)"
confined 101
