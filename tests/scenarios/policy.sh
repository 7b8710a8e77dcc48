#!/bin/bash
# Tests the access that the admin grants and denies in agentguard.toml.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

# Public addresses that this node knows to be local.
ip address add 203.0.113.65/28 dev vmbr0

doors=(lan_ollama lan_ollama_udp lan_dns lan_dns_tcp router_dns ten_net public_host in_3000_from_lan in_3000_from_admin)
create 101
start 101
gets_through 101 "${everyday_probes[@]}" "${doors[@]}" node_public_address public_neighbour

step "With no policy file"
guard 101
restart 101
gets_through 101 router_dns public_host
blocked 101 lan_ollama lan_dns ten_net in_3000_from_lan node_public_address public_neighbour

step "allow, deny and inbound affect only what they list"
policy <<'TOML'
[defaults]
allow = ["10.0.0.0/24"]
deny = ["203.0.113.10"]

[container.101]
hostname = "ct101"
allow = ["192.168.10.20:11434/tcp"]
inbound = [22, "3000 from 192.168.20.0/24"]
TOML
restart 101
confined 101
gets_through 101 lan_ollama ten_net in_3000_from_admin
blocked 101 lan_ollama_udp public_host in_3000_from_lan
ok pct exec 101 -- curl -sS --max-time 10 http://192.168.10.20:11434/ http://10.0.0.20/
says 'hello from lanhost' 'hello from far'

step "dns replaces the resolvers that were discovered"
policy <<<$'[defaults]\ndns = ["192.168.10.20"]'
restart 101
gets_through 101 lan_dns lan_dns_tcp
blocked 101 router_dns lan_http lan_ollama

step "The guest's resolv.conf does not affect the rules"
ok agentguard set defaults --delete dns
ok pct exec 101 -- sh -c 'echo nameserver 192.168.10.20 >/etc/resolv.conf; touch /etc/.pve-ignore.resolv.conf'
restart 101
blocked 101 lan_dns lan_dns_tcp
stop 101

step "The start is refused if the section belongs to an earlier container with that VMID"
policy <<<$'[container.101]\nhostname = "someone-else"\nallow = ["192.168.10.20"]'
refused 101 someone-else

step "A bad value in one container's section refuses only that container"
policy <<<$'[container.102]\nallow = ["not an address"]'
create 102
guard 102
refused 102 'agentguard.toml:2'
start 101
