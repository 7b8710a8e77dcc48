#!/bin/bash
# Tests profiles, their inheritance by copies, hostnames in place of VMIDs, and blocked = "reject".
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

profile_of() { agentguard status "$1" --json | jq --raw-output '.containers[0].profile'; }

# curl_status VMID ADDRESS: 7 if the connection fails, and 28 if it times out.
curl_status() {
    inside "$1" "curl --silent --max-time 5 http://$2/"
    same "curl's status for $2" $status "$3"
}

ok agentguard set defaults --snapshots off
create 101 --hostname source --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
unconfined 101
gets_through 101 lan_ollama public_host

step "enable assigns a profile to a container that is given by hostname"
ok agentguard set profile.coding --egress allowlist --domains www.example.org --allow 192.168.10.20:11434
changes_nothing one_line 'no profile .codign.*claude, codex, coding' agentguard enable source --profile codign
ok agentguard enable SOURCE --profile coding
same "its profile" "$(profile_of source)" coding
holds "its section has its id" grep -q "$(id_of 101)" $policy_file
blocked 101 lan_http node_ssh
gets_through 101 lan_ollama
blocked 101 public_host
ok agentguard status
says 'allowlist \(coding\)'

step "A denied connection times out, or fails immediately with reject"
curl_status 101 192.168.10.20 28
ok agentguard set profile.coding --blocked reject
says 'apply it to CT 101'
curl_status 101 192.168.10.20 7
curl_status 101 203.0.113.10 7
inside 101 'ping -c1 -W5 192.168.10.20'
says filtered
inside 101 'echo x | socat -t5 - UDP:192.168.10.20:7'
says 'no route to host'
blocked 101 lan_http node_ssh
blocked 101 public_host
verify 0 source
ok agentguard log source
says '192.168.10.20:80'

step "Without the service, the connection is still blocked"
ok systemctl stop agentguard
curl_status 101 192.168.10.20 28
ok systemctl start agentguard

step "A clone made by pct inherits the profile, and starts without an edit"
stop 101
ok pct clone 101 102
one_line 'several containers.*101, 102' agentguard check source
one_line 'no container has that hostname' agentguard check nonesuch
ok pct set 102 --hostname copy
start 102
same "its profile" "$(profile_of copy)" coding
holds "the mark names the profile as inherited" grep -q 'v1 vmid=102 .*profile=inherited:coding' /etc/pve/firewall/102.fw
fetches 102 http://www.example.org/
reaches 102 lanhost 192.168.10.20:11434
curl_status 102 203.0.113.10 7
restart 102
same "its profile" "$(profile_of copy)" coding

step "The clone's first section keeps the profile, and then takes precedence over the mark"
ok agentguard allow copy api.example.org
fetches 102 http://www.example.org/
fetches 102 http://api.example.org/
ok agentguard set profile.open --allow 192.168.10.0/24
sed -i 's/profile=[a-z:]*coding/profile=inherited:open/' /etc/pve/firewall/102.fw
restart 102
same "its profile" "$(profile_of copy)" coding

step "A profile can be removed from a container"
ok agentguard set copy --reset
same "its profile" "$(profile_of copy)" null
reaches 102 internet 203.0.113.10:80
ok pct clone 101 103 --hostname third
ok agentguard enable third
ok agentguard set third --delete profile
same "its profile" "$(profile_of third)" null

step "An error in a profile refuses only the containers that use it"
sed -i 's/^blocked = .*/blocked = "deny"/' $policy_file
refused 101 'blocked' 'agentguard set profile.coding --blocked'
restart 102
ok agentguard set profile.coding --delete blocked
start 101

step "A shipped profile keeps its allowlist when a key is added to it"
ok agentguard set profile.claude --domains www.example.org
ok agentguard set copy --profile claude
ok agentguard status copy --json
json '.containers[0] | .egress == "strict" and (.domains | index("api.anthropic.com") and index("www.example.org"))'
curl_status 102 203.0.113.10:11434 7
