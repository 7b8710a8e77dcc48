#!/bin/bash
# Measures the plugin's routes through pveproxy, on a node with 100 guarded containers.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=worlds.sh
. "$(dirname "$0")/worlds.sh"
# shellcheck source=../scenarios/lib/plugin.sh
. "$(dirname "$0")/../scenarios/lib/plugin.sh"

install_plugin
start_web_ui
add_api_users
# The guests are attached to the node itself, where pvedaemon can see their rules.
holder[node]=$$
for vmid in {1000..1099}; do guest node "$vmid" guarded; done
ok systemctl start agentguard
sleep 10

declare -A paths=([proxmox]=lxc/1050/config [status]=lxc/1050/agentguard [list]=agentguard)
once() {
    timed "$1" request admin GET "${paths[$1]}"
    same "the status of the response" "$code" 200
}
interleave 15 once proxmox status list
responds 200 admin GET agentguard
json '.data | length == 100 and all(.kernel == "confined")'
ratio "the status route, against Proxmox's config route, ms" status proxmox
result 'the status route, ms' "$(calculate "$(median status)" 0)" '< 200'
result "the node's list for the datacenter, ms" "$(calculate "$(median list)" 0)" '< 1000'
