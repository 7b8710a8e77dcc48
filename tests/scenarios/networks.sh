#!/bin/bash
# Tests seeded random networks, some of them broken. A guest that reached the internet without the
# guard must still reach what the policy allows, nothing else may reach the LAN, and verify must
# agree with curl in the guest. Do not use $RANDOM in a subshell, because bash reseeds it there.
# slow: 70 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/dhcp.sh
. "$(dirname "$0")/lib/dhcp.sh"
# shellcheck source=lib/networks.sh
. "$(dirname "$0")/lib/networks.sh"

seed=${NETWORKS_SEED:-101}
rounds=${NETWORKS_ROUNDS:-8}
echo "NETWORKS_SEED=$seed NETWORKS_ROUNDS=$rounds"
RANDOM=$seed

declare -A deck=() drawn=()
# draw TRAIT VALUE...: picks a value without replacement, so that a few rounds cover every value.
draw() {
    local cards at
    read -ra cards <<<"${deck[$1]:-${*:2}}"
    at=$((RANDOM % ${#cards[@]}))
    drawn[$1]=${cards[at]}
    unset "cards[at]"
    deck[$1]=${cards[*]}
}

# The node as the DHCP server of its NAT bridge.
nat_dhcp_server() {
    if [ -e /run/nat-dhcp.pid ]; then
        local pid
        pid=$(cat /run/nat-dhcp.pid)
        kill "$pid"
        eventually "the old DHCP server has ended" test ! -e "/proc/$pid/fd/0"
    fi
    ok dnsmasq --conf-file=/dev/null --user=root --port=0 --interface=vmbr1 --bind-interfaces --no-ping \
        --dhcp-range=10.77.0.100,10.77.0.199,10m --dhcp-authoritative --dhcp-leasefile=/run/nat-leases \
        --pid-file=/run/nat-dhcp.pid "$@"
}

build_network() {
    local resolver=${drawn[resolver]} gateway=${drawn[gateway]} nic=name=eth0,hwaddr=02:00:00:00:01:01
    local bridge=vmbr0 address=192.168.10.51/24
    [ "${drawn[fault]}" != dead-resolver ] || resolver=10.0.0.99
    [ "${drawn[wiring]}" = bridged ] || bridge=vmbr1 address=10.77.0.51/24 gateway=10.77.0.1
    if [ "${drawn[addressing]}" = static ]; then
        ok pct set 101 --net0 "$nic,bridge=$bridge,ip=$address,gw=$gateway" --nameserver "$resolver"
    else
        ok pct set 101 --net0 "$nic,bridge=$bridge,ip=dhcp" --delete nameserver
        local offers=("--dhcp-option=option:router,$gateway" "--dhcp-option=option:dns-server,$resolver")
        if [ $bridge = vmbr0 ]; then dhcp_server "${offers[@]}"; else nat_dhcp_server "${offers[@]}"; fi
    fi
}

# This runs after the boot, so that the guest has its lease.
break_network() {
    case ${drawn[fault]} in
    forward-drop) drop_forwarded ;;
    no-uplink) ip netns exec router nft add rule ip uplink out oifname wan drop ;;
    esac
}

mend_network() {
    pass_forwarded
    ip netns exec router nft flush chain ip uplink out
}

# `unlisted` is an allowlist without the name that verify tries.
write_policy() {
    local egress=${drawn[egress]/unlisted/allowlist}
    printf '[defaults]\nsnapshots = "off"\negress = "%s"\n' "$egress"
    [[ ! $egress =~ allowlist|strict ]] || echo "domains = [\"$name\"]"
}

# With unrestricted egress, a container may query its resolver and its gateway.
may_ask_lanhost() {
    [ "${drawn[egress]}" = internet ] || return 1
    [[ ${drawn[resolver]} == *.20 && ${drawn[fault]} != dead-resolver ]] ||
        [[ ${drawn[gateway]} == *.20 && ${drawn[wiring]} == bridged ]]
}

try_network() {
    local name=www.example.org before=offline after=offline probes=("${everyday_probes[@]}" ten_net)
    [ "${drawn[egress]}" != unlisted ] || name=api.example.org
    may_ask_lanhost || probes+=(lan_dns)
    build_network
    start 101
    gets_through 101 "${probes[@]}"
    break_network
    if can_fetch 101 $name; then before=online; fi
    same "without the guard" $before "$([ "${drawn[fault]}" = none ] && echo online || echo offline)"
    mend_network
    stop 101

    write_policy | policy
    guard 101
    start 101
    blocked 101 "${probes[@]}"
    if may_ask_lanhost; then gets_through 101 lan_dns; fi
    break_network
    if can_fetch 101 $name; then after=online; fi
    if [ "${drawn[egress]}" = none ]; then
        same "with no internet" $after offline
        verify 0 101 --json
        json 'all(.probes[]; .result == "blocked")'
    elif [ $after = online ]; then
        verify 0 101
    else
        same "offline with the guard, and so without it" $before offline
        verify 1 101 --json
        json 'any(.findings[]; .severity == "refuse")'
    fi
    if [[ ${drawn[egress]} =~ allowlist|unlisted|strict ]]; then
        holds "a name that is not listed stays closed" not can_fetch 101 www.example.com
    fi
    mend_network
    stop 101
    ok agentguard disable 101 --yes
}

lanhost_routes
ip netns exec router nft 'add table ip uplink; add chain ip uplink out { type filter hook forward priority 0; }'
# A veth offloads checksums that are then never computed, and dhclient drops such replies.
nft 'add table ip toy_dhcp; add chain ip toy_dhcp out { type filter hook output priority 0; };
    add rule ip toy_dhcp out udp sport 67 udp checksum set 0'
create 101

for ((round = 1; round <= rounds; round++)); do
    draw addressing static dhcp
    draw wiring bridged bridged nat
    draw resolver 192.168.10.1 192.168.10.20
    draw gateway 192.168.10.1 192.168.10.20
    draw egress internet internet allowlist unlisted strict learn none
    draw fault none none none none none dead-resolver forward-drop no-uplink
    step "Network $round: ${drawn[*]@K}"
    try_network
done
