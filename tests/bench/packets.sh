#!/bin/bash
# Small packets and TCP through the guard, and beside it.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=worlds.sh
. "$(dirname "$0")/worlds.sh"

command -v iperf3 >/dev/null || abort "this root lacks iperf3"
policy <<<$'[container.1601]\negress = "learn"'
world none
guest none 1000 bare
crowd one 1
guest one 1601 guarded
within one nft add element bridge agentguard c1601_admitted '{ 198.51.100.10 }'
crowd many 500
guest many 1600 bare
for name in none one many; do on_network_of $name-gateway iperf3 --server --daemon --bind 198.51.100.10; done

# filter WORLD on|off: the kernel takes the hooks of a dormant table out of the packets' path.
filter() {
    local flags=''
    [ "$2" = on ] || flags='{ flags dormant; }'
    [ "$1" = none ] || within "$1" nft "$(printf "add table %s agentguard $flags\n" bridge inet netdev)"
}

# The rules learn the gateway's MAC address from its ARP reply, so the first packet goes with the filter on.
for name in one-1000 one-1601 many-1000; do
    holds "the internet answers" quietly on_network_of $name ping -c1 -W1 198.51.100.10
done
for name in one many; do
    filter $name off
    holds "without the filter, so does the LAN" quietly on_network_of $name-1000 ping -c1 -W1 10.80.0.1
    filter $name on
    holds "with it, the LAN is silent" not quietly on_network_of $name-1000 ping -c1 -W1 10.80.0.1
done

# What arrived, in thousands of 64-byte datagrams and in Gbit a second. The machine's speed drifts by more
# than the filter costs, so each burst is short and has a twin: the same guest, with the filter switched.
once() {
    local state client=(on_network_of "$1" iperf3 --client 198.51.100.10 --affinity '0,1' --json)
    for state in $(shuf --echo on off); do
        filter "${1%-*}" "$state"
        "${client[@]}" --udp --length 64 --bitrate 0 --blockcount 20000 |
            jq --exit-status '.end.sum | (.packets - .lost_packets) / .seconds / 1000' | sample "udp-$1-$state"
        "${client[@]}" --bytes 256M | jq --exit-status '.end.sum_received.bits_per_second / 1e9' | sample "tcp-$1-$state"
    done
}
interleave 60 once none-1000 one-1000 one-1601 many-1000 many-1600

# compare WHAT GUEST [UDP-TARGET TCP-TARGET]
compare() {
    paired "$1: small packets, kpps" "udp-$2-on" "udp-$2-off" "${3:+>= $3}"
    paired "$1: TCP, Gbit/s" "tcp-$2-on" "tcp-$2-off" "${4:+>= $4}"
}
compare 'no filter either way, which shows the noise' none-1000
compare 'guarded, against no filter' one-1000 0.85 0.95
compare 'with egress by name' one-1601 0.85 0.95
compare 'one of 500 guarded' many-1000 0.85 0.95
compare 'unguarded, beside 500' many-1600 0.97 0.95
