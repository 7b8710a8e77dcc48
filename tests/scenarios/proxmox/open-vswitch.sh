#!/bin/bash
# shellcheck disable=SC2154 # lib/ sets them
# Tests Open vSwitch, whose traffic passes no bridge hook unless firewall=1 adds a Linux bridge.
# needs: vm
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/service.sh
. "$(dirname "$0")/../lib/service.sh"
# shellcheck source=../lib/uplinks.sh
. "$(dirname "$0")/../lib/uplinks.sh"

is_set_down() { ip -json link show dev "$1" | quietly jq --exit-status '.[0].flags | index("UP") | not'; }

policy <<<$'[defaults]\nsnapshots = "off"'
trunk eno2
ok systemctl start openvswitch-switch
ok ovs-vsctl add-br vmbr2 -- add-port vmbr2 eno2
ip link set vmbr2 up
nic=$(static_nic 101 hwaddr=BC:24:11:00:01:01,tag=30)
second_nic=name=eth1,bridge=vmbr2,hwaddr=BC:24:11:00:01:02,tag=30
probe from_second_nic 101 lanhost 'udp dport 9021' \
    "ip link set eth1 up && forge udp dev=eth1 smac=bc:24:11:00:01:02 dmac=$lanhost_mac src=192.168.10.61 dst=192.168.10.20 dport=9021"

step "Without the guard, every probe gets through"
create 101 --net0 "$nic" --net1 $second_nic
start 101
same "its master" "$(master_of veth101i0)" ovs-system
gets_through 101 "${sample_probes[@]}" from_second_nic
stop 101

step "Without firewall=1 the container is refused, and the fix confines it"
ok pct set 101 --hookscript local:snippets/agentguard --delete net1
refused 101 'net0 is on Open vSwitch'
ok bash -c "$(grep -o -m1 'pct set 101 --net0 .*' <<<"$out")"
start 101
same "its master" "$(master_of veth101i0)" fwbr101i0
online 101
blocked 101 "${sample_probes[@]}"
verify 0 101

step "A NIC that is hot-plugged without firewall=1 is taken down"
ok pct set 101 --net1 $second_nic
eventually "the new NIC is down" is_set_down veth101i1
blocked 101 from_second_nic
mailed 'veth101i1 was on openvswitch'

step "A NIC that loses firewall=1 is also taken down"
ok pct set 101 --net0 "$nic" --delete net1
eventually "the NIC is down" is_set_down veth101i0
same "its master" "$(master_of veth101i0)" ovs-system
blocked 101 "${sample_probes[@]}"

step "With firewall=1 restored, the container is online and confined again"
ok pct set 101 --net0 "$nic,firewall=1"
await_confined 101
online 101
blocked 101 "${sample_probes[@]}"
