#!/bin/bash
# A network behind a multipath route is treated like one behind a route with a single next hop.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

is_open() { quietly agentguard explain 101 "$1"; }
becomes_local() {
    eventually "the rules follow" not is_open "$1"
    cannot_reach 101 internet "$1"
}
becomes_public() {
    eventually "the rules follow" is_open "$1"
    reaches 101 internet "$1"
}

policy <<<$'[defaults]\nsnapshots = "off"'
for tunnel in wg0 wg1; do
    ip link add $tunnel up type veth peer name ${tunnel}p
    ip link set ${tunnel}p up
done
create 101
guard 101
start 101
for address in 192.0.2.1 198.51.100.11 198.51.100.12; do reaches 101 internet $address:80; done

step "A network behind one tunnel is local"
ok ip route add 192.0.2.0/24 dev wg0
becomes_local 192.0.2.1:80
ok ip route delete 192.0.2.0/24
becomes_public 192.0.2.1:80

step "So is a network behind two tunnels"
ok ip route add 192.0.2.0/24 nexthop dev wg0 nexthop dev wg1
becomes_local 192.0.2.1:80
ok ip route delete 192.0.2.0/24
becomes_public 192.0.2.1:80

step "Each router of a multipath route is local, and the network behind them is not"
ok ip route add 192.0.2.0/24 nexthop via 198.51.100.11 dev wg0 onlink nexthop via 198.51.100.12 dev wg1 onlink
becomes_local 198.51.100.11:80
becomes_local 198.51.100.12:80
reaches 101 internet 192.0.2.1:80
ok ip route delete 192.0.2.0/24
becomes_public 198.51.100.12:80

step "A group of nexthop objects counts, even if the kernel reports only its id"
ok sysctl -w net.ipv4.nexthop_compat_mode=0
ok ip nexthop add id 1 dev wg0
ok ip nexthop add id 2 dev wg1
ok ip nexthop add id 3 group 1/2
ok ip route add 192.0.2.0/24 nhid 3
becomes_local 192.0.2.1:80
ok ip nexthop replace id 2 via 198.51.100.12 dev wg1 onlink
becomes_local 198.51.100.12:80
