#!/bin/bash
# Upgrades release 0.2.0 while guarded, quarantined and proxied containers with secrets are running.
# needs: release-0.2.0
# slow: 35 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"
# shellcheck source=lib/upgrade.sh
. "$(dirname "$0")/lib/upgrade.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

# uses_secret VMID: a request from the container reaches the API with the secret added.
uses_secret() {
    : >$api_log
    inside "$1" "curl -s --max-time 10 --output /dev/null --write-out '%{http_code}' https://api.anthropic.com/v1/messages"
    same "the HTTP status for CT $1" "$out" 200
    server_saw 'x-api-key: made-up-key'
}

# proxy_is_upgraded VMID: the container's proxy runs the installed binary.
proxy_is_upgraded() { [ "/proc/$(proxy_pid "$1")/exe" -ef /usr/lib/agentguard/proxy ]; }

create_flooder 101
install_old 0.2.0
serve_apis
set_secret anthropic made-up-key
policy <<'POLICY'
[container.102]
egress = "strict"
domains = ["www.example.org"]
secrets = ["anthropic"]

[container.104]
secrets = ["anthropic"]
POLICY
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
create 103
create 104
start 103
gets_through 103 ten_net public_host
ok agentguard enable 101 102 103 104
for vmid in 101 102 104; do start $vmid; done
ok agentguard allow 101 10.0.0.20
ok agentguard quarantine 103
for vmid in 102 104; do uses_secret $vmid; done
log_shows 102 v1/messages
is_denied 102 www.example.com
log_shows 102 'lookup +www.example.com'
connect allowed 101 socat - TCP:10.0.0.20:7
connect login admin ssh root@192.168.10.51 sh
record_state 101 102 103 104
ids=$(for vmid in 101 102 103 104; do id_of $vmid; done)

step "The upgrade loses nothing"
apt_get install /root/agentguard.deb
for vmid in 102 104; do eventually "the proxy of CT $vmid runs the new binary" proxy_is_upgraded $vmid; done
for vmid in 101 102 104; do await_confined $vmid; done
ok agentguard status --json
json '.containers | map(.kernel) == ["confined", "confined", "cut-off", "confined"]'
ok agentguard log 102
says v1/messages 'lookup +www.example.com' 'took snapshot'
for name in allowed login; do carries $name; done
for vmid in 102 104; do uses_secret $vmid; done
blocked 102 public_host
blocked 103 public_host
holds "CT 103 is still frozen" is_frozen 103
state_is_intact 101 102 103 104
holds "the upgrade migrated the secrets file" quietly jq --exit-status '.revision == 1' /etc/pve/priv/agentguard-secrets.json
same "the ids" "$(for vmid in 101 102 103 104; do id_of $vmid; done)" "$ids"
ok agentguard release 103
gets_through 103 public_host

step "A container restarts with its secret under the new hook"
restart 102
uses_secret 102

step "A container that was started by the old release stays confined after a flush, without the service"
flooding
ok systemctl stop agentguard
ok nft flush ruleset
blocked 104 ten_net
nothing_leaked
