#!/bin/bash
# Tests egress = "allowlist". Only the listed names resolve, and only their addresses are reachable.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"

dns-record a.b.wild.example.org 198.51.100.11
dns-record wild.example.org 198.51.100.11
dns-record evilwild.example.org 198.51.100.11
create 101 --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
for address in 198.51.100.{10,11,12}:80 203.0.113.10:80 198.51.100.53:53 198.51.100.10:{53,853}; do reaches 101 internet "$address"; done
reaches 101 lanhost 192.168.10.20:80
gets_through 101 router_dns lan_dns lan_dns_tcp
policy <<TOML
[presets]
site = ["www.example.org", "alias.example.org"]
[container.101]
snapshots = "off"
egress = "allowlist"
domains = ["@site", "@claude", "*.wild.example.org", "lanhost.example.org", "many.example.org"]
allow = ["192.168.10.20:53"]
TOML
guard 101
restart 101
says 'internet by name'

step "An address is reachable as soon as the DNS answer arrives"
cannot_reach 101 internet 198.51.100.10:80
fetches 101 https://www.example.org/
reaches 101 internet 198.51.100.10:80
cannot_reach 101 internet 203.0.113.10:80
verify 0 101

step "CNAME chains, wildcards, TCP, and answers too long for UDP"
cannot_reach 101 internet 198.51.100.12:80
fetches 101 http://alias.example.org/
is_denied 101 cdn.example.net
ok agentguard verify 101 --name www.example.com --ping 203.0.113.10 --lan 192.168.10.20:80 --router 192.168.10.1
says 'dns .*blocked +blocked' 'ping .*blocked +blocked'
resolves 101 A.b.WILD.example.org 198.51.100.11 +tcp
is_denied 101 wild.example.org
is_denied 101 evilwild.example.org +tcp
resolves 101 www.example.org '' -t AAAA
# shellcheck disable=SC2046 # one word each
dns-record many.example.org $(seq -f 203.0.113.%g 100 199)
inside 101 'dig +noedns many.example.org'
says 'Truncated, retrying in TCP' 'ANSWER: 64'

step "The allowed addresses follow DNS changes"
dns-record www.example.org 203.0.113.10
fetches 101 http://www.example.org/
reaches 101 internet 203.0.113.10:80
dns-record www.example.org 198.51.100.10

step "DNS cannot be used as a tunnel through any resolver"
holds "allowed names reach the resolver" upstream_saw a.b.wild.example.org
for server in '' @192.168.10.1 @198.51.100.53 '@198.51.100.53 +tcp' @192.168.10.20; do is_denied 101 secret.example.com "$server"; done
is_denied 101 'secret\\.wild.example.org'
holds "no other name does" not upstream_saw secret
arrivals watch router raw udp dport 53 ip saddr "$(address_of 101)"
for server in 192.168.10.1 198.51.100.53 198.51.100.10; do
    ok in-netns-of 101 forge udp smac="$(mac_of 101)" dmac=$router_mac src="$(address_of 101)" dst=$server dport=53
done
same "hand-made queries at the router" "$(arrivals count router raw)" 0
for server in 192.168.10.1 198.51.100.53 198.51.100.10; do log_shows 101 "blocked +$server:53/udp"; done
blocked 101 router_dns lan_dns lan_dns_tcp
cannot_reach 101 internet 198.51.100.10:853

step "A name and its search-domain variants share one log line, and routine lookups are not logged"
inside 101 'curl -sS http://pkg.example.net/; dig -x 192.168.10.20; dig ct101; dig pkg.example.net.lan; dig own.example.net.example.org'
log_shows 101 'allow 101 own.example.net.example.org$'
ok agentguard log 101
says 'allow 101 pkg.example.net$' 'pkg.example.net.lan +lan is assumed to be a search domain'
omits 'allow 101 pkg.example.net\.|pkg.example.net.example.org|arpa|lookup +ct101'
ok agentguard explain 101 mcp-proxy.anthropic.com

step "An allowed name that resolves to a local address grants no access"
resolves 101 lanhost.example.org 192.168.10.20
cannot_reach 101 lanhost 192.168.10.20:80
log_shows 101 '192.168.10.20:80/tcp +lanhost.example.org .*allow 101 192.168.10.20:80/tcp'

step "Filtering works with any resolv.conf, after a flush in the guest, and after a reboot from inside"
for line in 'options use-vc' 'nameserver 127.0.0.53' 'nameserver 203.0.113.99'; do
    inside 101 "echo '$line' >/etc/resolv.conf; curl -sS --max-time 10 http://www.example.org/"
    says 'hello from internet'
done
ok in-netns-of 101 nft flush ruleset
resolves 101 www.example.org 198.51.100.10
reboot_inside 101
cannot_reach 101 internet 198.51.100.12:80
fetches 101 http://www.example.org/

step "A nested network in the container, such as Docker creates"
ip netns add nested
in-netns-of 101 sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
in-netns-of 101 ip link add docker0 up type veth peer name eth0 netns /run/netns/nested
in-netns-of 101 ip address add 172.17.0.1/16 dev docker0
ip -n nested -batch - <<<$'address add 172.17.0.2/16 dev eth0\nlink set eth0 up\nroute add default via 172.17.0.1'
ok ip netns exec nested dig +short @192.168.10.1 www.example.org
says 198.51.100.10
ip netns delete nested

step "allow and revoke accept names, and revoking a name drops only its connections"
exits 1 agentguard explain 101 api.example.org
is_denied 101 api.example.org
log_shows 101 'lookup +api.example.org .*agentguard allow 101 api.example.org'
ok agentguard allow 101 api.example.org
ok agentguard explain 101 api.example.org
resolves 101 api.example.org 198.51.100.11
ok agentguard explain 101 198.51.100.11:7
connect api 101 socat - TCP:198.51.100.11:7
connect www 101 socat - TCP:198.51.100.10:7
ok agentguard revoke 101 api.example.org
is_cut api
carries www
cannot_reach 101 internet 198.51.100.11:80
is_denied 101 api.example.org
exits 1 agentguard revoke 101 claude.ai
says '@claude'
exits 2 agentguard allow 101 @nonesuch
says 'no preset @nonesuch'
exits 2 agentguard allow 101 api.example.org:0
says 'bad port'

step "Learned addresses survive a flush of the node's ruleset"
delete_rules
await_confined 101
carries www
reaches 101 internet 198.51.100.10:80
cannot_reach 101 internet 198.51.100.11:80

step "While the service is stopped, no new destination is allowed, and a start reports why"
ok systemctl stop agentguard
carries www
inside 101 'dig +tries=1 +time=1 alias.example.org'
says 'timed out|no servers'
cannot_reach 101 internet 198.51.100.12:80
restart 101
says 'agentguard.service, which is not running' 'systemctl start'
cannot_reach 101 internet 198.51.100.10:80
ok systemctl start agentguard
fetches 101 http://www.example.org/

step "Stopping the container removes all of its state"
stop 101
eventually "the resolver has ended" not resolver_pid
