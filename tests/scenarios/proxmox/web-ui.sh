#!/bin/bash
# Operates the plugin's panels in Chromium, on Proxmox's own web UI. web-ui.js has the browser's steps.
# needs: plugin browser
# slow: 150 s
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/plugin.sh
. "$(dirname "$0")/../lib/plugin.sh"
same "the node's kind" "$NODE_KIND" proxmox

# in_browser STEP: has the browser perform one of the steps in web-ui.js.
in_browser() {
    local reply=''
    echo "browser: $1"
    echo "$1" >&"${browser[1]}"
    read -r -t 600 reply <&"${browser[0]}" || true
    [ "$reply" = ok ] || abort "the browser could not $1"
    pass
}

install_plugin
start_web_ui
ok pveum user add admin@pve --password "$api_password"
ok pveum acl modify / --users admin@pve --roles Administrator
create 101 --hostname coder
start 101
gets_through 101 lan_ollama lan_http public_host

export NODE_PATH=${BROWSER_DIR:-/opt/browser}/node_modules
coproc browser { node "$(dirname "$0")/web-ui.js" admin "$api_password"; }
in_browser "log in"

step "Guard the container, and allow a denied target for an hour"
in_browser "guard the container"
in_browser "open the activity"
blocked 101 lan_ollama lan_http
in_browser "allow the denied target for an hour"
gets_through 101 lan_ollama
blocked 101 lan_http
ok agentguard --json status 101
json '.containers[0].expiring | length == 1 and (.[0].expires - now | . > 3000 and . <= 3600)'

step "Edit the policy"
in_browser "add and edit an entry"
gets_through 101 lan_http
in_browser "remove the entry"
blocked 101 lan_http
in_browser "change the egress mode"
blocked 101 public_host
in_browser "restore the egress mode"
gets_through 101 public_host
in_browser "verify the container"

step "Hostile file names and output stay text"
hostile=$(node --print "require('$(dirname "$0")/../../plugin/ui').hostile('name')")
# shellcheck disable=SC2016 # the container expands it
write_hostile=(sh -c 'echo "$0" | tee "/root/$0"' "$hostile")
ok pct exec 101 -- "${write_hostile[@]}"
in_browser "see the hostile file name"
ok agentguard run 101 --name hostile -- "${write_hostile[@]}"
in_browser "see the hostile run"

step "The datacenter's list"
in_browser "run the doctor and open the container"

step "Quarantine, roll back and release"
in_browser "quarantine the container"
holds "it is frozen" is_frozen 101
blocked 101 public_host lan_ollama
in_browser "roll back and release"
await_boot 101
ok pct exec 101 -- test ! -e "/root/$hostile"
gets_through 101 public_host
blocked 101 lan_http

step "Disable the guard"
in_browser "disable the guard"
gets_through 101 lan_http
in_browser "close"
