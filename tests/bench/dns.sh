#!/bin/bash
# Measures the latency that the service adds to a DNS lookup.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

policy <<<$'[container.102]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["*.example.org"]'
for n in {1..200}; do echo "203.0.113.$((n + 20)) n$n.example.org"; done >>/etc/node/records
dns-record www.example.org 198.51.100.10
create 101
create 102
guard 102
start 101
start 102
resolves 102 www.example.org 198.51.100.10

next=1
once() {
    local names=(www.example.org{,,,,,,,,,})
    case $1 in
    direct) in-netns-of 101 env DNS_SERVER=192.168.10.1 dns-load time "${names[@]}" ;;
    admitted) in-netns-of 102 dns-load time "${names[@]}" ;;
    new)
        mapfile -t names < <(seq -f n%g.example.org $next $((next + 9)))
        in-netns-of 102 dns-load time "${names[@]}"
        next=$((next + 10))
        ;;
    esac >>"/tmp/series.$1"
    # Stay within the rate limit, so that every lookup is forwarded upstream.
    sleep 0.7
}
interleave 20 once direct admitted new
same "admitted addresses" "$(nft list set netdev agentguard c102_admitted | grep -o '203\.0\.113' | wc -l)" 200
result 'a lookup without the guard, ms' "$(calculate "$(median direct)")"
result 'added when its addresses are already admitted, ms' "$(calculate "$(median admitted) - $(median direct)")" '< 2'
result 'added when they are new, ms' "$(calculate "$(median new) - $(median direct)")" '< 15'
