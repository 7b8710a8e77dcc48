#!/bin/bash
# Checks that the output of enable, allow, revoke and explain matches real packets, and that the
# suggested fixes work.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/networks.sh
. "$(dirname "$0")/lib/networks.sh"

policy <<<$'[defaults]\nsnapshots = "off"\n[presets]\na = ["www.example.org"]\nb = ["*.example.org"]'
create 101 --net0 "$(on_lan 101),firewall=1"
start 101
in-netns-of 101 /opt/tests/node/network/serve box 3000 >/dev/null 2>&1
gets_through 101 in_3000_from_lan in_3000_from_admin public_host router_dns lan_ollama

step "enable lists the ports that it closes"
ok agentguard enable 101
says 'closed now: 7, 3000, 7/udp$' 'agentguard allow 101 --inbound'
blocked 101 in_3000_from_lan
ok bash -c "$(grep -o 'agentguard allow 101 --inbound.*' <<<"$out")"
says 'is allowed'

step "A narrow inbound entry that overlaps a wider one"
ok agentguard allow 101 --inbound 3000
exits 1 agentguard allow 101 --inbound '3000 from 192.168.20.30' --json
found still-open '.message | contains("open to all")'
follow_fix still-open
gets_through 101 in_3000_from_admin
blocked 101 in_3000_from_lan
exits 1 agentguard explain 101 --inbound 3000
says 'partly open' 'from 192.168.20.30 +open'

step "Traffic that can never be allowed"
for entry in 224.0.0.251:5353/udp 127.0.0.1:11434; do
    changes_nothing exits 1 agentguard allow 101 $entry --dry-run
    exits 1 agentguard allow 101 $entry --json
    follow_fix not-open
done

step "Networks and ranges"
ok agentguard allow 101 192.168.10.16/28:8000-8010
ok agentguard explain 101 192.168.10.16/29:8000-8005
exits 1 agentguard explain 101 192.168.10.0/24:8000-8020 --json
json '.state == "partial" and any(.parts[]; .example == "192.168.10.16:8000/tcp" and .state == "open")'

step "Traffic that is allowed without an entry"
exits 1 agentguard revoke 101 203.0.113.10 --json
follow_fix still-open
blocked 101 public_host
ok agentguard revoke 101 203.0.113.10
ok agentguard set 101 --dns 192.168.10.1,192.168.10.20
exits 1 agentguard revoke 101 192.168.10.1:53 --json
follow_fix still-open
blocked 101 router_dns

step "Domain names"
ok agentguard set 101 --egress allowlist --domains @a,@b
exits 1 agentguard allow 101 192.168.10.1:53 --json
follow_fix not-open
exits 1 agentguard revoke 101 @a --json
fix=$out
holds "the other preset keeps the name open" can_fetch 101 www.example.org
out=$fix
follow_fix still-open
holds "the name is closed" not can_fetch 101 www.example.org

# The stand-in's firewall reads no rules.
[ "$NODE_KIND" = proxmox ] || exit 0

step "An admin's rule in 101.fw, and the node's firewall"
is_applied() { [ "$(pve-firewall status)" = 'Status: enabled/running' ]; }
printf '[OPTIONS]\nenable: 1\n' >$cluster_fw
ok pvesh create /nodes/pve1/lxc/101/firewall/rules --type out --action REJECT --dest 192.168.10.20 --enable 1
ok systemctl start pve-firewall
eventually "Proxmox has applied the rules" is_applied
for target in 192.168.10.20:11434 192.168.10.5:8080; do
    exits 1 agentguard allow 101 $target/tcp --json
    fix=$out
    eventually "Proxmox has applied the rules" is_applied
    fails lxc-attach --name 101 -- curl -sS --max-time 2 "http://$target/"
    out=$fix
    follow_fix shadowed
    ok agentguard allow 101 $target/tcp
    eventually "Proxmox has applied the rules" is_applied
    ok lxc-attach --name 101 -- curl -sS --max-time 5 "http://$target/"
done
