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
world control
guest control 1000 bare
crowd one 1
guest one 1601 guarded
within one nft add element bridge agentguard c1601_admitted '{ 198.51.100.10 }'
crowd many 500
guest many 1600 bare
for name in none control one many; do on_network_of $name-gateway iperf3 --server --daemon --bind 198.51.100.10; done
sleep 5

# What arrived, in thousands of 64-byte datagrams and in Gbit a second.
once() {
    local client=(on_network_of "$1" iperf3 --client 198.51.100.10 --time 1 --affinity '0,1' --json)
    "${client[@]}" --udp --length 64 --bitrate 0 | jq --exit-status '.end.sum | (.packets - .lost_packets) / .seconds / 1000' | sample "udp-$1"
    "${client[@]}" | jq --exit-status '.end.sum_received.bits_per_second / 1e9' | sample "tcp-$1"
    pass
}
interleave 25 once none-1000 control-1000 one-1000 one-1601 many-1000 many-1600

# compare WHAT GUEST [UDP-TARGET TCP-TARGET]
compare() {
    ratio "$1: small packets, kpps" "udp-$2" udp-none-1000 "${3:+>= $3}"
    ratio "$1: TCP, Gbit/s" "tcp-$2" tcp-none-1000 "${4:+>= $4}"
}
compare 'no filter either, which shows the noise' control-1000
compare 'guarded, against no filter' one-1000 0.85 0.95
compare 'with egress by name' one-1601 0.85 0.95
compare 'one of 500 guarded' many-1000 0.85 0.95
compare 'unguarded, beside 500' many-1600 0.95 0.95
