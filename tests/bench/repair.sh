#!/bin/bash
# Measures whether the LAN is reachable after `nft flush ruleset`, and how long connectivity takes
# to recover.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=worlds.sh
. "$(dirname "$0")/worlds.sh"

# The last guest of the largest world has the maximum number of policy entries.
entries=$(for n in {0..511}; do printf '"10.9.%d.%d:80", ' $((n / 256)) $((n % 256)); done)
printf '[defaults]\nsnapshots = "off"\n[container.1099]\nallow = [%s]\n' "$entries" >$policy_file
for count in 1 10 100; do
    crowd w$count $count
    watch_in w$count
    on_network_of w$count-1000 ping -c1 198.51.100.10
done
sleep 5

# A guest sends one datagram each millisecond to its gateway, and one to the internet.
once() {
    local sender
    on_network_of "$1-gateway" nft -f - <<'RULES'
flush ruleset
table ip seen { chain in { type filter hook input priority 0;
    ip daddr 10.80.0.1 udp dport 9 counter drop; ip daddr 198.51.100.10 udp dport 9 counter drop; }; }
RULES
    # shellcheck disable=SC2016 # Perl's variables
    on_network_of "$1-1000" perl -MSocket -MTime::HiRes=time,sleep -e 'socket S, AF_INET, SOCK_DGRAM, 0; my $start = time;
        for my $n (1 .. 3000) {
            send S, "x", 0, pack_sockaddr_in(9, inet_aton $_) for qw(10.80.0.1 198.51.100.10);
            my $early = $start + $n / 1000 - time; sleep $early if $early > 0 }' &
    sender=$!
    sleep 0.3
    within "$1" nft flush ruleset
    wait $sender
    mapfile -t counts < <(on_network_of "$1-gateway" nft list ruleset | grep -oP 'packets \K\d+')
    echo "${counts[0]}" | sample "open-$1"
    echo $((counts[0] + 3000 - counts[1])) | sample "back-$1"
}
interleave 9 once w1 w10 w100
for count in 1 10 100; do
    result "$count running: datagrams that reached the LAN, in all rounds" "$(awk '{ sum += $1 } END { print sum }' /tmp/series.open-w$count)" '== 0'
    result "$count running: all rules are back after, ms" "$(median back-w$count)" '<= 100'
done
