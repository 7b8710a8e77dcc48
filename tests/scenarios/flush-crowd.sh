#!/bin/bash
# Checks that a flush lets no packet through, with 100 guarded containers and the service stopped.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/flush.sh
. "$(dirname "$0")/lib/flush.sh"

# shellcheck source=../bench/worlds.sh
. "$(dirname "$0")/../bench/worlds.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
crowd many 100
guest many 1600 bare
on_network_of many-gateway nft 'table ip seen { set flooders { type ipv4_addr; flags dynamic; }; set online { type ipv4_addr; flags dynamic; }
    chain in { type filter hook input priority 0; ip daddr 10.80.0.1 udp dport 9101 add @flooders { ip saddr };
    ip daddr 198.51.100.10 udp dport 9101 add @online { ip saddr }; }; }'
seen() { on_network_of many-gateway nft --json list set ip seen "$1" | jq --raw-output '[.nftables[].set.elem // empty | .[]] | join(" ")'; }
all_are_online() { [ "$(seen online | wc -w)" = 101 ]; }

step "Every container sends to its gateway and to the internet"
touch /run/flooding
flooders=()
for vmid in {1000..1099} 1600; do
    # shellcheck disable=SC2016 # Perl's variables
    on_network_of "many-$vmid" timeout 200 perl -MSocket -e 'socket my $socket, PF_INET, SOCK_DGRAM, 0;
        while (-e "/run/flooding") {
            send $socket, "x", MSG_DONTWAIT, pack_sockaddr_in(9101, inet_aton $_) for qw(10.80.0.1 198.51.100.10);
            select undef, undef, undef, 0.02;
        }' &
    flooders+=($!)
done
eventually "all containers reach the internet" all_are_online

step "Only the unguarded container reaches the LAN, before and after the flush"
ok nsenter --target "${holder[many]}" --net nft flush ruleset
on_network_of many-gateway nft delete element ip seen flooders "{ $(guest_address 1600) }"
sleep 3
rm /run/flooding
wait "${flooders[@]}"
same "the flooders" "$(seen flooders)" "$(guest_address 1600)"
