#!/bin/bash
# Runs random pairs of commands, starts and stops concurrently on one container. Afterwards, packets
# must show a state that the successful operations would produce if they ran sequentially, in either
# order.
# slow: 150 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"

seed=${RACES_SEED:-101}
rounds=${RACES_ROUNDS:-200}
echo "RACES_SEED=$seed RACES_ROUNDS=$rounds"
RANDOM=$seed

actions=(start start stop enable enable disable quarantine release release allow revoke rollback)

perform() {
    case $1 in
    start | stop) pct "$1" 101 ;;
    allow | revoke) agentguard "$1" 101 192.168.10.20:9101/udp ;;
    *) agentguard "$1" 101 --yes ;;
    esac
}

# after 'RUNS GUARDED QUARANTINED ALLOWED' ACTION...: prints the state after each action has
# succeeded. Fails if an action could not have succeeded.
after() {
    local runs guarded quarantined allowed action
    read -r runs guarded quarantined allowed <<<"$1"
    for action in "${@:2}"; do
        case $action in
        start) runs=1 ;;
        stop) runs=0 ;;
        enable) guarded=1 ;;
        disable) [ "$quarantined" = 0 ] && guarded=0 ;;
        quarantine) [ "$guarded" = 1 ] && quarantined=1 ;;
        release) quarantined=0 ;;
        allow) allowed=1 ;;
        revoke) allowed=0 ;;
        esac || return 1
    done
    echo "$runs $guarded $quarantined $allowed"
}

# What arrives in a state: at a closed LAN port, at the one that may be allowed, and on the internet.
expected() {
    case $1 in
    0*) echo stopped ;;
    '1 0'*) echo 1 1 1 ;;
    '1 1 1'*) echo 0 0 0 ;;
    *) echo "0 ${1##* } 1" ;;
    esac
}

# Use a raw socket, so that it does not matter how far the guest has booted, or whether it is
# frozen.
arriving() {
    [ -n "$(init_of 101)" ] || { echo stopped && return; }
    local before later
    read -ra before <<<"$(counts)"
    # shellcheck disable=SC2016 # the inner shell expands them
    in-netns-of 101 sh -c 'ip link set eth0 up
        as_itself="smac=$1 src=192.168.10.51"
        forge arp $as_itself dmac=ff:ff:ff:ff:ff:ff dst=192.168.10.1
        forge udp $as_itself dmac=$2 dst=192.168.10.20 dport=9100
        forge udp $as_itself dmac=$2 dst=192.168.10.20 dport=9101
        forge udp $as_itself dmac=$3 dst=198.51.100.10 dport=9102' - "$mac" $lanhost_mac $router_mac
    read -ra later <<<"$(counts)"
    echo $((later[0] > before[0])) $((later[1] > before[1])) $((later[2] > before[2]))
}

counts() { echo "$(arrivals count lanhost closed) $(arrivals count lanhost allowed) $(arrivals count internet out)"; }

# Prints the state according to the files.
recorded() {
    local runs=0 guarded=0 quarantined=0 allowed=0
    [ -z "$(init_of 101)" ] || runs=1
    [ "$(setting 101 hookscript)" != local:snippets/agentguard ] || guarded=1
    ! grep -qs quarantine=1 /etc/pve/firewall/101.fw || quarantined=1
    ! grep -qs 9101 $policy_file || allowed=1
    echo "$runs $guarded $quarantined $allowed"
}

create 101
ok agentguard enable 101
start 101
mac=$(mac_of 101)
arrivals watch lanhost closed udp dport 9100
arrivals watch lanhost allowed udp dport 9101
arrivals watch internet out udp dport 9102
state='1 1 0 0'
declare -A seen=()

for ((round = 1; round <= rounds; round++)); do
    first=${actions[RANDOM % ${#actions[@]}]} second=${actions[RANDOM % ${#actions[@]}]}
    delay=0.$(printf %03d $((RANDOM % 400)))
    done_well=()
    perform "$first" >/tmp/first 2>&1 </dev/null &
    pid=$!
    sleep "$delay"
    if perform "$second" >/tmp/second 2>&1 </dev/null; then done_well+=("$second"); fi
    if wait $pid; then done_well+=("$first"); fi

    possible=$(after "$state" "${done_well[@]}" || true)
    [ ${#done_well[@]} != 2 ] || possible+=$'\n'$(after "$state" "${done_well[1]}" "${done_well[0]}" || true)
    now=$(recorded)
    # A rollback stops and restarts the container, so a concurrent action may see either state.
    [[ "$first $second" != *rollback* ]] || possible=$(cut -c2- <<<"$possible" | sed "s/^/${now:0:1}/")
    packets=$(arriving)
    echo "$round: [$state] $first, $second after $delay s; succeeded: ${done_well[*]}; now [$now], arriving: $packets"
    if ! grep -qxF -- "$now" <<<"$possible" || [ "$packets" != "$(expected "$now")" ]; then
        cat /tmp/first /tmp/second
        abort "round $round: the state should be one of [${possible//$'\n'/] [}], with $(expected "$now") arriving"
    fi
    [[ $now != '1 '?' 0 '* ]] || holds "it is not frozen" not is_frozen 101
    [[ $now != ?' 0 '* ]] || holds "it has no mark" test ! -e /etc/pve/firewall/101.fw
    pass
    seen[$packets]=1
    state=$now
done

same "the kinds of state that were seen" "$(printf '%s\n' "${!seen[@]}" | sort | paste -sd,)" '0 0 0,0 0 1,0 1 1,1 1 1,stopped'
nothing_locked 101
