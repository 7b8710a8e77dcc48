#!/bin/bash
# Checks that the rules follow the router and the resolvers in the DHCP lease.
# slow: 60 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/dhcp.sh
. "$(dirname "$0")/lib/dhcp.sh"

is_online() { pct exec 101 -- curl -sS --max-time 2 http://www.example.org/ 2>&1 | grep -q '^hello'; }
plan_has() { quietly jq --exit-status ".plan | $1" /run/agentguard/101.json; }
has_address() { [ "$(address_of 101)" = "$1" ]; }

policy <<<$'[defaults]\nsnapshots = "off"'
lanhost_routes
dhcp_server --dhcp-option=3,192.168.10.20 --dhcp-option=6,192.168.10.20
create 101 --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
online 101
unconfined 101
reaches 101 lanhost 192.168.10.20:53

step "enable requests the lease that it did not observe"
ok agentguard enable 101 --yes
eventually "the lease's router is the gateway" plan_has '.nics[0].gateway == "192.168.10.20"'
eventually "it is online" is_online
confined 101

step "The next start allows the router and the resolvers immediately"
restart 101
says 'DNS to .*192\.168\.10\.20' "its lease's router and resolvers"
confined 101

step "A renewal with new values blocks the old resolver, and the guest may keep its old route"
dhcp_server
eventually "the router is the gateway again" plan_has '.nics[0].gateway == "192.168.10.1"'
eventually "it is online" is_online
cannot_reach 101 lanhost 192.168.10.20:53

step "A renewal that the service has missed"
ok systemctl stop agentguard
dhcp_server --dhcp-option=6,192.168.10.20 --dhcp-option=option:T1,100
eventually "the guest has the new resolver" pct exec 101 -- grep -q 192.168.10.20 /etc/resolv.conf
ok systemctl start agentguard
eventually "the service has asked for it" plan_has 'any(.resolvers[]; . == "192.168.10.20")'
dhcp_server
restart 101
eventually "the lease of the new start counts" plan_has '.resolvers == ["192.168.10.1"]'

step "The guest's own resolver setting grants no access"
inside 101 'echo nameserver 192.168.10.20 >/etc/resolv.conf'
ok systemctl restart agentguard
cannot_reach 101 lanhost 192.168.10.20:53

step "\`dns\` overrides the lease"
policy <<<$'[defaults]\nsnapshots = "off"\ndns = ["192.168.10.1"]'
dhcp_server --dhcp-option=3,192.168.10.20 --dhcp-option=6,192.168.10.20
eventually "the new lease counts" plan_has '.nics[0].gateway == "192.168.10.20" and .resolvers == ["192.168.10.1"]'
cannot_reach 101 lanhost 192.168.10.20:53
attempt agentguard doctor
says 'leaves out the resolver of its DHCP lease'
ok bash -c "$(grep -o 'agentguard set 101 --dns.*' <<<"$out")"
reaches 101 lanhost 192.168.10.20:53

step "More leases than the rules can hold"
for last in {201..208}; do
    dhcp_server --dhcp-range="192.168.10.$last,192.168.10.$last,2m"
    eventually "it has its next address" has_address "192.168.10.$last"
done
eventually "it is online" is_online

step "Without the service, the gateway comes from the policy"
stop 101
ok systemctl stop agentguard
dhcp_server --dhcp-option=3,192.168.10.20
start 101
holds "the node's own gateway is assumed" not is_online
ok agentguard log 101
says 'went to [0-9a-f:]{17}, which is not its gateway 192.168.10.1'
policy <<<$'[defaults]\nsnapshots = "off"\ngateway = "192.168.10.20"'
restart 101
confined 101

step "enable reports that no server confirmed the lease, and its fix works once a server responds"
ok agentguard disable 101
ok ip netns exec router nft 'table ip mute { chain in { type filter hook input priority 0; udp dport 67 drop; }; }'
ok agentguard enable 101
says 'no DHCP server confirmed' 'pct reboot 101'
ok ip netns exec router nft delete table ip mute
ok pct reboot 101
eventually "it is online" is_online
ok agentguard enable 101
omits 'no DHCP server'
