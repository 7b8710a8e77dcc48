#!/bin/bash
# Measures small-packet and TCP throughput of guarded and unguarded guests, for each filter layout.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=worlds.sh
. "$(dirname "$0")/worlds.sh"

command -v iperf3 >/dev/null || abort "this root lacks iperf3"
policy <<<$'[container.1601]\negress = "learn"'
for name in none control; do
    world $name
    guest $name 1600 bare
done
crowd one 1
guest one 1601 guarded
within one nft add element netdev agentguard c1601_admitted '{ 198.51.100.10 }'
crowd many 500
crowd linux65 100 6.5
for name in many linux65; do guest $name 1600 bare; done
for name in none control one many linux65; do
    on_network_of $name-gateway iperf3 --server --daemon --bind 198.51.100.10
done

guarded=(one-1000 one-1601 many-1000 linux65-1000)
bare=(control-1600 many-1600 linux65-1600)
for name in "${bare[@]}"; do holds "the LAN answers $name" quietly on_network_of "$name" ping -c1 -W1 10.80.0.1; done
for name in "${guarded[@]}"; do
    holds "the internet answers $name" quietly on_network_of "$name" ping -c1 -W1 198.51.100.10
    holds "the LAN does not answer $name" not quietly on_network_of "$name" ping -c1 -W1 10.80.0.1
done

# Records the throughput, in thousands of 64-byte datagrams and in Gbit per second. The machine's
# speed drifts by more than the filter costs, so each burst is short, and is paired with one from a
# world that has no rules.
once() {
    local side client
    local -A sender=([own]=$1 [base]=none-1600)
    for side in $(shuf --echo own base); do
        client=(on_network_of "${sender[$side]}" iperf3 --client 198.51.100.10 --affinity '0,1' --json)
        "${client[@]}" --udp --length 64 --bitrate 0 --blockcount 20000 |
            jq --exit-status '.end.sum | (.packets - .lost_packets) / .seconds / 1000' | sample "udp-$1-$side"
        "${client[@]}" --bytes 256M | jq --exit-status '.end.sum_received.bits_per_second / 1e9' | sample "tcp-$1-$side"
    done
}
interleave 40 once "${guarded[@]}" "${bare[@]}"

# compare WHAT GUEST [UDP-TARGET TCP-TARGET]
compare() {
    paired "$1: small packets, kpps" "udp-$2-own" "udp-$2-base" "${3:+>= $3}"
    paired "$1: TCP, Gbit/s" "tcp-$2-own" "tcp-$2-base" "${4:+>= $4}"
}
compare 'no filter on either side, which shows the noise' control-1600
compare 'guarded, against no filter' one-1000 0.85 0.90
compare 'with egress by name' one-1601 0.85 0.90
compare 'one of 500 guarded' many-1000 0.85 0.90
compare 'unguarded, beside 500' many-1600 0.97 0.95
compare 'layout for Linux 6.5: one of 100 guarded' linux65-1000 0.85 0.90
compare 'layout for Linux 6.5: unguarded, beside 100' linux65-1600 0.97 0.95
