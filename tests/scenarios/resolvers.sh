#!/bin/bash
# Tests egress by name with every query type, and with resolvers that run in the guest, are slow or
# do not respond.
# slow: 30 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

dnsmasq=(dnsmasq --conf-file=/dev/null --user=root --no-resolv --no-hosts)

# forward_to ADDRESS...
forward_to() {
    local list
    list=$(printf '"%s",' "$@")
    policy <<<$'[container.101]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["*.example.org"]\n'"dns = [$list]"
    [ -z "$(init_of 101)" ] || eventually "they are in force" grep -qF "\"forwarders\":[${list%,}]" /run/agentguard/101.json
}

answers() { [ "$(in-netns-of 101 dig +short +tries=1 +time=1 "@$1" "$2")" = "$3" ]; }

has_no_resolver() { [ -z "$(in-netns-of 101 ss --no-header --listening --tcp --udp sport 53)" ]; }

# It blocks ads.example.org, as a Pi-hole does.
ok ip netns exec far "${dnsmasq[@]}" --pid-file=/run/far.pid --bind-interfaces --listen-address=10.0.0.20 --local=/#/ \
    --host-record=www.example.org,198.51.100.10 --mx-host=mx.example.org,mail.example.org,10 \
    --dns-rr=www.example.org,{44,52,65280},03090109
dns-record ads.example.org 198.51.100.11
forward_to 10.0.0.20 192.168.10.1
create 101
guard 101
start 101

step "Every query gets a reply"
resolves 101 www.example.org '3 9 0109' -t SSHFP
resolves 101 www.example.org '3 9 1 09' -t TLSA
resolves 101 www.example.org '\# 4 03090109' -t TYPE65280
resolves 101 mx.example.org '10 mail.example.org.' -t MX
resolves 101 www.example.org 198.51.100.10 +dnssec +cookie +nsid +padding=128
is_denied 101 www.example.com -t TYPE65280
while read -r code query; do
    inside 101 "dig +tries=1 $query"
    says "status: $code"
done <<'QUERIES'
NOERROR www.example.org ANY +notcp
NOERROR . NS
REFUSED version.bind CH TXT
NOTIMP www.example.org +opcode=status
FORMERR +header-only
BADVERS www.example.org +edns=1 +noednsnegotiation
QUERIES

step "A resolver in the guest works, and the queries that it forwards are filtered"
ok in-netns-of 101 ip link add pods0 up type veth peer name eth9
ok in-netns-of 101 ip address add 10.89.0.1/24 dev pods0
ip netns add pod
in-netns-of 101 ip link set eth9 netns /run/netns/pod
ip -n pod -batch - <<<$'address add 10.89.0.2/24 dev eth9\nlink set eth9 up\nroute add default via 10.89.0.1'
for listen in '--bind-interfaces --listen-address=127.0.0.1,10.89.0.1' ''; do
    # shellcheck disable=SC2086 # none or two words
    ok in-netns-of 101 "${dnsmasq[@]}" --pid-file=/run/inner.pid $listen --server=192.168.10.1 --host-record=db.internal,10.89.0.2
    holds "the guest's resolver gets the first query" answers 127.0.0.1 db.internal 10.89.0.2
    ok ip netns exec pod dig +short +tries=1 @10.89.0.1 db.internal
    says 10.89.0.2
    resolves 101 db.internal 10.89.0.2 @10.89.0.1 +tcp
    resolves 101 www.example.org 198.51.100.10 @127.0.0.1
    inside 101 'dig +tries=1 @127.0.0.1 secret.example.com'
    says NXDOMAIN
    kill "$(cat /run/inner.pid)"
    eventually "it has ended" has_no_resolver
    resolves 101 www.example.org 198.51.100.10 @127.0.0.1
    resolves 101 www.example.org 198.51.100.10 @127.0.0.53 +tcp
    ok ip netns exec pod dig +short +tries=1 @10.89.0.1 www.example.org
    says 198.51.100.10
done
ip netns delete pod
log_shows 101 'lookup +secret.example.com'

step "The first resolver is used unless it does not respond"
resolves 101 ads.example.org ''
holds "the second was not asked" not upstream_saw ads.example.org
# Queries whose first label is "api".
arrivals watch far asked 'udp dport 53 @th,160,32 0x03617069'
resolves 101 api.example.org ''
same "queries for api.example.org at the first" "$(arrivals count far asked)" 1
ok ip netns exec far nft 'add table ip mute; add chain ip mute in { type filter hook input priority 0; }; add rule ip mute in udp dport 53 drop'
resolves 101 ads.example.org 198.51.100.11 +time=9
log_shows 101 'resolver .*10.0.0.20 does not answer.*192.168.10.1 is asked instead'
resolves 101 api.example.org 198.51.100.11
same "queries for api.example.org at the first, now that it is silent" "$(arrivals count far asked)" 1
ok ip netns exec far nft delete table ip mute
eventually "the first is asked again" answers 127.0.0.1 ads.example.org ''

step "A resolver that takes three seconds works"
kill "$(cat /run/far.pid)"
ip -n far address add 10.0.0.21/32 dev lo
ip -n router route add 10.0.0.21 via 10.0.0.20
ok ip netns exec far slow-resolver 10.0.0.21 3
forward_to 10.0.0.21
resolves 101 www.example.org 198.51.100.10 +time=9

step "A resolver that the node cannot reach is reported, along with one that it can reach"
forward_to 10.0.0.99
inside 101 'dig +tries=1 +time=9 www.example.org'
says SERVFAIL
log_shows 101 '10.0.0.99 does not answer the node, so no name resolves.*agentguard set 101 --dns 192.168.10.1$'
attempt agentguard doctor
says '10.0.0.99 does not answer' 'agentguard set 101 --dns 192.168.10.1$'
said=$out
holds "the slow one is not accused" not in_log 101 10.0.0.21
ok bash -c "$(grep -o 'agentguard set 101 --dns.*' <<<"$said")"
resolves 101 www.example.org 198.51.100.10
attempt agentguard doctor
omits 'does not answer'
