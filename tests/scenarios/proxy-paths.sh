#!/bin/bash
# Checks that the proxy gives a container no network path that it would not have without a secret.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

serve_apis
set_secret anthropic made-up-key
policy <<<$'[defaults]\nsnapshots = "off"'
create 101
guard 101
start 101

# request URL: leaves the status in $out, which is 000 if no server answered.
request() { inside 101 "curl -s --max-time 3 --output /dev/null --write-out '%{http_code}' $1"; }
answers() { request "$1" && same "the status of $1" "$out" 200; }
is_silent() { request "$1" && holds "$1 does not answer" test "$out" != 200; }
set_net0() { ok pct set 101 --net0 "$(pct config 101 | sed -n 's/^net0: //p' | sed 's/,link_down=.//'),link_down=$1"; }
messages=https://api.anthropic.com/v1/messages

step "With unrestricted egress, every connection uses the container's own source address"
ok agentguard set 101 --secrets anthropic
arrivals watch router from_node 'ip saddr 192.168.10.5 tcp dport 443'
arrivals watch router from_guest 'ip saddr 192.168.10.51 tcp dport 443'
answers https://www.example.org/
answers $messages
server_saw 'x-api-key: made-up-key'
same "packets from the node's address" "$(arrivals count router from_node)" 0
holds "packets came from the container's address" test "$(arrivals count router from_guest)" -gt 0

step "The router's rules for the container therefore apply"
ip netns exec router nft "table ip own { chain f { type filter hook forward priority -5;
    ip saddr 192.168.10.51 ip daddr { 198.51.100.10, $api_address } reject; }; }"
is_silent https://www.example.org/
is_silent $messages
answers https://www.example.com/
ip netns exec router nft delete table ip own

step "A disconnected NIC has no network access in any mode, even without the service"
for egress in internet allowlist strict; do
    ok agentguard set 101 --egress $egress --domains www.example.org
    answers https://www.example.org/
    answers $messages
    [ $egress != internet ] || ok systemctl stop agentguard
    ok agentguard explain 101 www.example.org:443
    set_net0 1
    for target in www.example.org:443 198.51.100.10:443; do
        exits 1 agentguard explain 101 $target
        says 'net0 is disconnected'
    done
    : >$api_log
    is_silent "--resolve www.example.org:443:198.51.100.10 https://www.example.org/"
    is_silent "--resolve api.anthropic.com:443:$api_address $messages"
    server_missed made-up-key
    set_net0 0
    ok systemctl start agentguard
    answers $messages
done
log_shows 101 'NIC is disconnected'

step "Disconnecting the NIC drops open connections, and no lookup leaves the node"
ok agentguard allow 101 '*.example.net'
inside 101 'dig +tries=1 +time=2 before.example.net'
holds "a lookup leaves the node while the NIC is connected" upstream_saw before.example.net
in-netns-of 101 timeout 60 openssl s_client -quiet -servername api.anthropic.com -connect $api_address:443 </dev/null &>/tmp/client &
client=$!
eventually "the connection is open" grep -q 'verify return' /tmp/client
sleep 1
holds "the connection stays open" test -d /proc/$client
set_net0 1
eventually "the connection is cut" test ! -d /proc/$client
inside 101 'dig +tries=1 +time=2 after.example.net'
says SERVFAIL
holds "the lookup did not leave the node" not upstream_saw after.example.net

step "A second NIC without a gateway does not replace the first"
ok pct set 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
await_confined 101
ok in-netns-of 101 ip route replace default via 10.77.0.1
is_silent "--resolve www.example.org:443:198.51.100.10 https://www.example.org/"
set_net0 0
answers "--resolve www.example.org:443:198.51.100.10 https://www.example.org/"
