#!/bin/bash
# Tests `allow --for`, `pending`, and the mail about a detached run's denials.
# slow: 55 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"
# shellcheck source=lib/runs.sh
. "$(dirname "$0")/lib/runs.sh"

pending_is() { agentguard pending 101 --json | quietly jq --exit-status ".containers[0].pending | $1"; }

# A container's only server echoes its input.
serve_echo() { in-netns-of "$1" socat TCP-LISTEN:3000,reuseaddr,fork PIPE & }

rules_have_inbound_deadline() { nft list ruleset | quietly grep 'dport 3000 .*meta time'; }

policy <<<$'lockout = "warn"\n[defaults]\negress = "strict"\ndomains = ["api.example.org"]'
create 101
guard 101
start 101
server=192.168.10.20:7

step "Denied targets are pending, including those of a run whose copy is gone"
ok agentguard run 101 --detach -- sh -c 'dig +tries=1 www.example.org; sleep 1'
is_denied 101 tracker.example.net
inside 101 "socat -u /dev/null TCP:$server,connect-timeout=0.2; socat -u /dev/null TCP:192.168.10.5:8006,connect-timeout=0.2"
mailed 'CT 101: run 1 .*agentguard allow 101 www.example.org --for 1h'
eventually "the run has ended" no_run_is_active
holds "its copy is gone" last_run_is '.state == "finished"'
eventually "four targets are pending" pending_is 'length == 4'
holds "the name is the run's" pending_is 'any(.allow == "www.example.org" and .runs == [1])'
holds "the node's login is not suggested" pending_is 'any(.target == "192.168.10.5:8006/tcp" and .allow == null)'
ok agentguard pending
says "agentguard allow 101 $server/tcp"
ok agentguard pending 101 --dismiss tracker.example.net
is_denied 101 tracker.example.net
exits 2 agentguard pending 101 --dismiss other.example.net

step "A restart and a repair keep the deadline"
ok agentguard allow 101 $server www.example.org cdn.example.net:7 --inbound 3000 --for 1h --json
deadline=$(jq .expires <<<"$out")
holds "only the login is still pending" pending_is 'map(.target) == ["192.168.10.5:8006/tcp"]'
restart 101
ok nft flush ruleset
await_confined 101
holds "status has the deadline" status_says 101 ".expiring | length == 4 and all(.expires == $deadline)"
ok agentguard status 101
says 'inbound 3000 is allowed for another 59m'
ok agentguard explain 101 www.example.org
says 'is open for another 59m'
nft list ruleset >/tmp/saved.nft
ok unshare --net nft --check --file <(sed '/hook .*gress device/d' /tmp/saved.nft)

step "Entries expire while the service is down, and their connections are cut"
# CT 102 may connect to the whole internet, which includes its client.
create 102
guard 102
ok agentguard set 102 --egress internet
start 102
ok agentguard allow 102 --inbound 3000 --for 1h
serve_echo 102
for connection in public idle; do
    connect $connection router socat - TCP:192.168.10.52:3000,bind=192.0.2.2,retry=20,interval=0.1
done
ok agentguard allow 101 cdn.example.net:22
ok agentguard allow 101 192.168.10.20:80 --for 1h
<<<<<<< HEAD
ok agentguard allow 101 $server www.example.org cdn.example.net:7 --inbound 3000 --for 12s --json
deadline=$(jq .expires <<<"$out")
serve_echo
in-netns-of 101 socat -u OPENSSL:198.51.100.10:443,verify=0,snihost=www.example.org /dev/null &
through_proxy=$!
=======
ok agentguard allow 102 --inbound 3000 --for 10s
carries public
ok agentguard allow 101 $server www.example.org cdn.example.net:7 --inbound 3000 --for 10s --json
deadline=$(jq .expires <<<"$out")
serve_echo 101
>>>>>>> expiry
resolves 101 cdn.example.net 198.51.100.12
connect address 101 socat - TCP:$server
# Using the permanent port of the same address must not keep the temporary one open.
inside 101 'socat -u /dev/null TCP:198.51.100.12:22,connect-timeout=0.2'
connect name 101 socat - TCP:198.51.100.12:7
connect inbound lanhost socat - TCP:192.168.10.51:3000,retry=20,interval=0.1
reaches 101 lanhost $server
ok systemctl stop agentguard
proxied=(--resolve www.example.org:443:198.51.100.10 https://www.example.org/)
fetches 101 "${proxied[@]}"
carries name
holds "a connection through the proxy is open" test -d /proc/$through_proxy
while [ "$(date +%s)" -le "$deadline" ]; do sleep 0.2; done
<<<<<<< HEAD
for connection in address name inbound; do is_cut $connection; done
holds "the proxy has closed its connection" test ! -d /proc/$through_proxy
=======
is_cut address name inbound public
>>>>>>> expiry
cannot_reach 101 lanhost $server
inside 101 "curl -sS --max-time 10 ${proxied[*]}"
says 'access denied'
reaches 101 lanhost 192.168.10.20:80
holds "the rules are not outdated" status_says 101 '.kernel == "confined" and (.expiring | length == 1)'
exits 1 agentguard explain 101 $server

step "The service removes the expired entries"
holds "Proxmox's rules still have the inbound port" grep -q 'ACCEPT.* 3000 ' /etc/pve/firewall/101.fw
ok systemctl start agentguard
eventually "Proxmox's rules have lost it" not grep -q 'ACCEPT.* 3000 ' /etc/pve/firewall/101.fw
eventually "CT 102's rules have lost it too" not grep -q 'ACCEPT.* 3000 ' /etc/pve/firewall/102.fw
same "entries in the policy" "$(grep -o ' until ' "$policy_file" | wc -l)" 1
is_denied 101 www.example.org
eventually "the kernel's rules have lost it" not rules_have_inbound_deadline
ok agentguard allow 101 cdn.example.net:7
resolves 101 cdn.example.net 198.51.100.12
connect revoked 101 socat - TCP:198.51.100.12:7
ok agentguard revoke 101 cdn.example.net:7
is_cut idle revoked
holds "the rules that keep it cut are not outdated" status_says 102 '.kernel == "confined"'
ok agentguard allow 102 --inbound 3000
carries idle
ok agentguard check 101
ok agentguard set 101 --allow ''
says 'temporary entries still apply: 192.168.10.20:80 until'
ok agentguard revoke 101 192.168.10.20:80
cannot_reach 101 lanhost 192.168.10.20:80

step "Making a temporary name permanent keeps its connections"
ok agentguard set 101 --egress allowlist
ok agentguard allow 101 www.example.org --for 1h
resolves 101 www.example.org 198.51.100.10
connect kept 101 socat - TCP:198.51.100.10:7
ok agentguard allow 101 www.example.org
holds "nothing expires" status_says 101 '.expiring == []'
carries kept
