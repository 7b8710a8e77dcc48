#!/bin/bash
# Checks that a firewall inside the guest allows and blocks the same connections with and without
# the redirects to the proxy and to the DNS service.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

# Loads rules like those of Docker and of ufw with "deny" as the default in every direction. They
# allow DNS and HTTPS, but not HTTP.
load_firewall() {
    ok in-netns-of 101 sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter'
    ok in-netns-of 101 nft 'flush ruleset; table ip own {
        chain nat { type nat hook postrouting priority 100; ip saddr 172.17.0.0/16 oifname != "docker0" masquerade; }
        chain known { ct state established,related accept; ct state invalid drop; }
        chain services { meta l4proto { tcp, udp } th dport { 53, 443 } accept; }
        chain in { type filter hook input priority 0; policy drop; iifname lo accept; jump known; }
        chain out { type filter hook output priority 0; policy drop; oifname lo accept; jump known; jump services; }
        chain routed { type filter hook forward priority 0; policy drop; jump known; iifname docker0 jump services; }
    }'
}

# Sends two queries on one socket without waiting, as glibc does, and prints the number of replies.
# shellcheck disable=SC2016 # Perl expands it
two_queries='alarm 3; my $socket = IO::Socket::IP->new(PeerAddr => "192.168.10.1:53", Proto => "udp");
    $socket->send(pack "n6 (C/a)4 n2", $_, 256, 1, 0, 0, 0, qw(www example org), "", $_, 1) or die $! for 1, 28;
    print scalar(grep { sysread $socket, my $reply, 512 } 1, 2), " replies"'

guest=(in-netns-of 101)
nested=(ip netns exec nested)
web=(curl -sS --resolve 'www.example.org:443:198.51.100.10' --resolve 'www.example.org:80:198.51.100.10')

# obeys_firewall COMMAND-PREFIX...
obeys_firewall() {
    ok "$@" perl -MIO::Socket::IP -e "$two_queries"
    says '2 replies'
    ok "$@" dig +short +tries=1 +tcp @192.168.10.1 www.example.org
    says 198.51.100.10
    ok "$@" "${web[@]}" --max-time 10 https://www.example.org/
    says 'hello from'
    exits 28 "$@" "${web[@]}" --max-time 0.3 http://www.example.org/
}

both_obey_firewall() {
    obeys_firewall "${guest[@]}"
    obeys_firewall "${nested[@]}"
}

serve_apis
set_secret anthropic made-up-key
policy <<<$'[container.101]\nsnapshots = "off"\ndns = ["192.168.10.1"]'
create 101
guard 101
start 101
ip netns add nested
in-netns-of 101 ip link add docker0 up type veth peer name eth0 netns /run/netns/nested
in-netns-of 101 ip address add 172.17.0.1/16 dev docker0
ip -n nested -batch - <<<$'address add 172.17.0.2/16 dev eth0\nlink set eth0 up\nroute add default via 172.17.0.1'

step "Without any redirect"
fetches 101 http://www.example.org/
load_firewall
both_obey_firewall

step "With a secret"
ok agentguard set 101 --secrets anthropic
both_obey_firewall
ok "${nested[@]}" curl -sS --max-time 10 --insecure --resolve "api.anthropic.com:443:$api_address" https://api.anthropic.com/v1/models
server_saw made-up-key

step "Under strict, and after the guest reloads its rules"
ok agentguard set 101 --egress strict --domains www.example.org
both_obey_firewall
load_firewall
both_obey_firewall
ok "${nested[@]}" dig +tries=1 @192.168.10.1 www.example.com
says 'not in .domains.'
holds "no packet escaped the redirects" not in_log 101 ' blocked '

step "A nested container stays online when the guest's address is removed"
ok in-netns-of 101 sh -c 'ip address flush dev eth0; ip route add default via 192.168.10.1 dev eth0 onlink'
eventually "HTTPS works" "${nested[@]}" "${web[@]}" --max-time 2 https://www.example.org/

step "Only the guest's own rules blocked HTTP"
ok in-netns-of 101 nft flush ruleset
ok "${nested[@]}" "${web[@]}" --max-time 10 http://www.example.org/
says 'hello from'
