#!/bin/bash
# shellcheck disable=SC2154 # lib/ sets them
# Tests a guarded container under the Proxmox HA manager.
# needs: cluster
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/two-nodes.sh
. "$(dirname "$0")/../lib/two-nodes.sh"

ha_says() { quietly jq --exit-status ".service_status[\"ct:101\"] | $1" /etc/pve/ha/manager_status 2>/dev/null; }

runs_under_ha() { ha_says '.state == "started" and .running == 1' && has_booted 101; }

requested() { sed -n 's/^\s*state //p' /etc/pve/ha/resources.cfg; }

ha_log() { for node in pve1 pve2; do on $node journalctl --unit 'pve-ha-*' --output cat; done; }

create 101
start 101
unconfined 101
stop 101
ok agentguard enable 101
ok agentguard set defaults --admins 192.168.10.0/24
start 101
ok ha-manager add ct:101 --state started --max_relocate 0 --max_restart 0

step "A rollback is refused while HA's manager is not running"
changes_nothing exits 1 agentguard rollback 101 --yes
says "manager is not running" 'systemctl start pve-ha-crm pve-ha-lrm'
for node in pve1 pve2; do
    ok on $node /opt/tests/node/cluster/watchdog-mux
    ok on $node systemctl start pve-ha-crm pve-ha-lrm
done
patiently 180 "HA has taken it over" runs_under_ha

step "A rollback stops and starts the container through HA"
inside 101 'touch /root/later'
changes_nothing ok agentguard rollback 101 --dry-run
says 'stop the container through HA' 'restart the container through HA'
ok agentguard rollback 101 --yes
says 'is back at agentguard-base, and guarded'
same "the requested state" "$(requested)" started
patiently 60 "it runs" runs_under_ha
inside 101 'test -e /root/later'
same "the status of a test for the later file" "$status" 1
confined 101
holds "HA has seen no failure" not grep -E 'unable to|failed|relocat' <<<"$(ha_log)"

step "If the rollback fails, HA starts the container again"
# shellcheck disable=SC2016 # the mock expands it
replace /usr/sbin/pct '[ "$1" != rollback ] || { echo "no space left" >&2; exit 1; }; exec perl -T /usr/sbin/pct.real "$@"'
exits 2 agentguard rollback 101 --yes
says 'no space left' 'requested state is .started. again'
restore /usr/sbin/pct
same "the requested state" "$(requested)" started
patiently 120 "it runs" runs_under_ha

step "HA migrates the container, and it is confined on the other node"
ok ha-manager relocate ct:101 pve2
patiently 60 "HA is moving it" ha_says '.state == "relocate" or .node == "pve2"'
patiently 180 "it runs on pve2" ha_says '.node == "pve2" and .running == 1'
await_boot 101
confined 101
holds "pve1 has no rules left" not has_rules_on pve1 101

step "A quarantined container is rolled back although it is frozen, and stays isolated"
gets_through 101 public_host
ok on pve2 agentguard quarantine 101
ok on pve2 agentguard rollback 101 --yes
eventually "it has an address" quietly address_of 101
blocked 101 public_host lan_http
ok on pve2 agentguard release 101

step "A refused start ends in HA's error state, and root is told how to recover"
ok on pve2 pct set 101 --dev0 /dev/net/tun
ok on pve2 lxc-stop --kill --name 101
patiently 120 "HA has given up" ha_says '.state == "error"'
eventually "root has mail" on pve2 grep -qs 'refused to start under HA: .*dev0.*ha-manager set' /var/log/node/mail
ok on pve2 pct set 101 --delete dev0
attempt on pve2 agentguard doctor --json
found ha-error
recovery=$(jq --raw-output '.findings[] | select(.id == "ha-error") | .fix' <<<"$out")
ok on pve2 agentguard rollback 101 --yes
says 'HA has given up' 'is back at'
ok on pve2 bash -c "$recovery"
patiently 120 "it runs" runs_under_ha
confined 101

step "A container that HA keeps stopped stays stopped"
ok on pve2 pct stop 101
patiently 120 "HA has stopped it" ha_says '.state == "stopped"'
ok on pve2 agentguard rollback 101 --yes
omits 'through HA'
same "the requested state" "$(requested)" stopped
holds "CT 101 is down" is_stopped 101
