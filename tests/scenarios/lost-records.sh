#!/bin/bash
# Tests records under /run that are damaged, removed or unwritable.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

policy <<<$'[container.102]\negress = "allowlist"\ndomains = ["www.example.org"]'
create 101
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
gets_through 101 "${everyday_probes[@]}" public_host
guard 101
guard 102
restart 101
start 102

step "A damaged record is rewritten"
echo '{"plan": ' >/run/agentguard/101.json
eventually "it is whole" quietly jq --exit-status .init /run/agentguard/101.json
confined 101

step "Until it is rewritten, a damaged record still means that the container needs rules"
ok systemctl stop agentguard
: >/run/agentguard/101.json
delete_rules
restart 102
blocked 101 "${everyday_probes[@]}"
ok systemctl start agentguard
await_confined 101
confined 101

for loss in 'rm -r /run/agentguard' 'find /run/agentguard -mindepth 1 -delete' 'mv /run/agentguard /run/old'; do
    step "$loss"
    sh -c "$loss" || true
    eventually "the service has noticed" test -e /run/agentguard/101.json -a -e /run/agentguard/102.json
    await_confined 102
    eventually "names resolve" quietly pct exec 102 -- curl -sS --max-time 2 http://www.example.org/
    confined 101
done

step "With /run full, a quarantine succeeds, and survives a flush"
mount -o "remount,size=$(($(df --output=used -k /run | tail -n1) + 64))k" /run
# Keep filling every block that becomes free.
timeout 120 perl -e 'open F, ">>/run/ballast"; while (1) { syswrite F, "x" x 4096 or select undef, undef, undef, 0.001 }' &
filler=$!
is_full() { [ "$(df --output=avail -k /run | tail -n1)" -eq 0 ]; }
eventually "/run is full" is_full
ok agentguard quarantine 101
holds "it is frozen" is_frozen 101
holds "its mark says so" grep -q quarantine=1 /etc/pve/firewall/101.fw
[ "$NODE_KIND" = proxmox ] || holds "it has its snapshot" grep -q quarantine <<<"$(snapshots_of 101)"
blocked 101 public_host lan_http
delete_rules
eventually "the rules are back" status_says 101 '.kernel == "cut-off"'
blocked 101 public_host lan_http
kill $filler
