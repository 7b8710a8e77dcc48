#!/bin/bash
# Checks that the service follows changes to NICs and the policy, and keeps working without pmxcfs.
# slow: 30 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

defaults=$'[defaults]\nsnapshots = "off"'
policy <<<"$defaults"
create 101
start 101
unconfined 101
gets_through 101 lan_ollama
ok pct set 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
reaches 101 pve1 10.77.0.1:22
reaches 101 pve1 10.77.0.1:8006
ok pct set 101 --delete net1

step "A running container that is given the hookscript is confined"
guard 101
await_confined 101
confined 101

step "A hot-plugged NIC passes no traffic until it has rules"
policy <<<"$defaults"$'\nallow = ["10.77.0.1:22"]'
eventually "the door is open" status_says 101 '.doors == ["10.77.0.1:22"]'
ok systemctl stop agentguard
ok pct set 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
cannot_reach 101 pve1 10.77.0.1:22
ok systemctl start agentguard
await_confined 101
reaches 101 pve1 10.77.0.1:22
cannot_reach 101 pve1 10.77.0.1:8006

step "The same while the service runs, with a new MAC address and a new IP address"
ok pct set 101 --net1 name=eth1,bridge=vmbr1,hwaddr=BC:24:11:00:77:52,ip=10.77.0.52/24,firewall=1
await_confined 101
in-netns-of 101 ip neighbour flush all
reaches 101 pve1 10.77.0.1:22
cannot_reach 101 pve1 10.77.0.1:8006
ok nft list chain netdev agentguard c101_1
says 180c20000
ok pct set 101 --delete net1
await_confined 101
holds "plugging is no repair" not in_log 101 repair

step "A public network that the node joins becomes local"
gets_through 101 public_host
ip address add 203.0.113.5/24 dev vmbr1
eventually "the rules know it" grep -q 203.0.113.0/24 /etc/pve/firewall/101.fw
blocked 101 public_host
ip address delete 203.0.113.5/24 dev vmbr1

step "A storage server stays local while its name does not resolve"
dns-record nas.example.org 203.0.113.10
storages=$(cat /etc/pve/storage.cfg)
printf '%s\n\npbs: nas\n\tserver nas.example.org\n\tdatastore x\n\tnodes pve2\n' "$storages" >/etc/pve/storage.cfg
ok agentguard allow 101 10.0.0.20:1
blocked 101 public_host
dns-record nas.example.org
ok agentguard revoke 101 10.0.0.20:1
blocked 101 public_host
echo "$storages" >/etc/pve/storage.cfg

step "An edit of the policy is applied, and updates the Notes"
ok agentguard enable 101
blocked 101 lan_ollama
policy <<<"$defaults"$'\nallow = ["192.168.10.20:11434"]'
eventually "the door is open" status_says 101 '.doors == ["192.168.10.20:11434"]'
gets_through 101 lan_ollama
eventually "the Notes name the door" grep -q '^#.*11434' /etc/pve/lxc/101.conf

step "An invalid edit keeps the last good rules, and is reported"
policy <<<"$defaults"$'\nalow = ["192.168.10.20"]'
logged 'CT 101: the container keeps its last good rules.*alow.*agentguard.toml:3'
log_shows 101 'policy .*last good rules'
mailed 'last good rules'
gets_through 101 lan_ollama
confined 101
delete_rules
eventually "the last good rules are back" status_says 101 '.kernel == "outdated"'
gets_through 101 lan_ollama

step "Without pmxcfs, the missing policy is not treated as empty, and repairs continue"
policy <<<"$defaults"$'\ndeny = ["203.0.113.10"]'
await_confined 101
blocked 101 lan_ollama public_host
rules=$(rule_lines) pid=$(service_pid)
if [ "$NODE_KIND" = proxmox ]; then systemctl stop pve-cluster; else mount -t tmpfs empty /etc/pve; fi
logged 'cannot apply the policy'
delete_rules
eventually "the rules are back" rules_are "$rules"
sleep 2
blocked 101 lan_http public_host
if [ "$NODE_KIND" = proxmox ]; then systemctl start pve-cluster; else unmount /etc/pve; fi
policy <<<"$defaults"$'\ndeny = []'
await_confined 101
gets_through 101 public_host
same "the service's process" "$(service_pid)" "$pid"

step "The service does not restore a guard that was removed"
ok agentguard disable 101
sleep 2
unconfined 101
holds "there is no firewall file" test ! -e /etc/pve/firewall/101.fw
