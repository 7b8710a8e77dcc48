#!/bin/bash
# Tests the interlock through repairs, reboots, `disable` and the removal of the package.
# slow: 35 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/flush.sh
. "$(dirname "$0")/lib/flush.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
create 101
create 102
start 101
start 102
leaks_during true
unconfined 102
gets_through 101 via_ifb
guard 101
restart 101
doctor_finds false

step "No packet passes while the service repairs and reloads the rules"
nothing_leaks_during flush_and_reload

step "Each way to remove the filter fails closed, and the unguarded container is not affected"
ok systemctl stop agentguard
for damage in 'delete table netdev agentguard' 'flush table netdev agentguard' 'flush ruleset bridge' \
    'add table netdev agentguard { flags dormant; }' 'flush chain netdev agentguard c101_0_from'; do
    nothing_leaks_during nft "$damage"
    repair
done
nothing_leaks_during nft flush ruleset
blocked 101 via_ifb
unconfined 102

step "The node is unreachable while the veth is not on a bridge"
ok ip link set veth101i0 nomaster
gets_no_frames_through
ok ip link set veth101i0 master vmbr0
repair

step "The interlock works after a reboot from inside"
reboot_inside 101
same "veths with pins" "$(find /sys/fs/bpf/agentguard/101 -mindepth 1 -type d | wc -l)" 1
flush_fails_closed

step "The service attaches the interlock to a hot-plugged NIC"
ok systemctl start agentguard
ok pct set 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
eventually "the new veth has it" quietly compgen -G '/sys/fs/bpf/agentguard/101/veth101i1-*/agentguard_peer'
ok pct set 101 --delete net1
repair
ok nft flush ruleset

step "disable removes the interlock, even while the rules are missing"
ok agentguard disable 101
leaks_during nft flush ruleset
same "the veth's group" "$(cat /sys/class/net/veth101i0/netdev_group)" 0

step "Removing the package removes the interlock, and leaves the rules"
ok agentguard enable 101
apt_get remove agentguard
confined 101
leaks_during nft flush ruleset
apt_get install /root/agentguard.deb
await_interlock
repair
flush_fails_closed

step "doctor reports a container without its interlock, and the fix works"
ok rm -r /sys/fs/bpf/agentguard/101
notices() { grep -q 'CT 101: net0 has no interlock' <<<"$(agentguard doctor)"; }
eventually "doctor notices" notices
# Without the interlock, the bridge hook still drops the frames that skip the netdev hook.
blocked 101 via_ifb
ok agentguard enable 101
doctor_finds false

step "doctor reports a node without the BPF file system, and the fix works"
ok umount /sys/fs/bpf
restart 101
doctor_finds true
ok sh -c "$(jq --raw-output '.findings[] | select(.id == "no-interlock").fix' <<<"$out")"
await_interlock
doctor_finds false
ok systemctl stop agentguard
flush_fails_closed

step "No pin or chain remains for a new, unguarded container with the same VMID"
mv /usr/sbin/agentguard /usr/sbin/agentguard.real
stop 101
ok pct destroy 101
ok nft flush ruleset bridge
create 101
start 101
holds "the pins are gone" test ! -e /sys/fs/bpf/agentguard/101
unconfined 101
online 101
