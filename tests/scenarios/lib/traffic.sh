# shellcheck shell=bash
# Sends the probes that probes.sh defines, and counts the packets that arrive.

declare -A seen_open=() arrived=() probe_from=() probe_to=() probe_match=() probe_command=()

# probe NAME FROM TO MATCH COMMAND: FROM and TO are hosts or VMIDs.
probe() { probe_from[$1]=$2 probe_to[$1]=$3 probe_match[$1]=$4 probe_command[$1]=$5; }

run_on() {
    case $1 in
    [0-9]*) in-netns-of "$@" ;;
    pve1) "${@:2}" ;;
    *) ip netns exec "$@" ;;
    esac
}

# send_probes VMID NAME...: sends the probes in parallel, because a blocked probe waits for its
# timeout.
send_probes() {
    local name code
    local -A senders=()
    define_probes "$1"
    shift
    for name; do
        arrivals watch "${probe_to[$name]}" "$name" "${probe_match[$name]}"
    done
    for name; do
        run_on "${probe_from[$name]}" timeout 30 bash -c "${probe_command[$name]}" </dev/null >"/tmp/probe.$name" 2>&1 &
        senders[$name]=$!
    done
    for name; do
        code=0
        wait "${senders[$name]}" || code=$?
        # Status 1 means that there was no reply. After any other error, the probe may not have been
        # sent.
        [ $code -le 1 ] || abort "probe $name could not run (status $code): $(cat "/tmp/probe.$name")"
    done
    for name; do
        arrived[$name]=$(arrivals count "${probe_to[$name]}" "$name")
        printf '  %-24s %s arrived at %s\n' "$name" "${arrived[$name]}" "${probe_to[$name]}"
    done
}

# gets_through VMID NAME...
gets_through() {
    local name
    send_probes "$@"
    for name in "${@:2}"; do
        holds "$name gets through for CT $1" test "${arrived[$name]}" -gt 0
        [ "${arrived[$name]}" = 0 ] || seen_open[$name]=1
    done
    # Forged frames have left false entries in the neighbour caches.
    ip -n lanhost neighbour flush all
}

# blocked VMID NAME...: asserts that no probe arrives. Each must have got through earlier in the
# scenario.
blocked() {
    local name
    send_probes "$@"
    for name in "${@:2}"; do
        if [ -n "${seen_open[$name]:-}" ]; then
            same "packets of $name for CT $1" "${arrived[$name]}" 0
        else
            fail "$name never got through, so its silence proves nothing"
        fi
    done
}

# Asserts that the container's own programs reach the internet and the resolver.
# shellcheck disable=SC2016 # the container expands it
online() {
    ok pct exec "$1" -- sh -ec '
        ping -c1 -W5 198.51.100.10 | grep received
        echo "udp: $(dig +short +notcp www.example.org) tcp: $(dig +short +tcp api.example.org)"
        curl -sS --max-time 10 https://www.example.org/'
    says ' 1 received' 'udp: 198.51.100.10 tcp: 198.51.100.11' 'hello from internet'
}

everyday_probes=(lan_ping lan_http router_http node_ssh)

unconfined() { gets_through "$1" "${everyday_probes[@]}"; }

# The container must also be online, or a broken network would pass as confinement.
confined() {
    online "$1"
    blocked "$1" "${everyday_probes[@]}"
}
