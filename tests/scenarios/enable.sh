#!/bin/bash
# Tests `enable` and `disable` on containers with existing configuration.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"

step "CT 101 has a hookscript, a firewall file and an admin's snapshot"
cat >/var/lib/vz/snippets/mine.sh <<'SCRIPT'
#!/bin/sh
echo "$2" >>/tmp/phases
SCRIPT
chmod +x /var/lib/vz/snippets/mine.sh
create 101 --hookscript local:snippets/mine.sh
mkdir -p /etc/pve/firewall
printf '# mine\n[OPTIONS]\nenable: 0\n\n[RULES]\nOUT DROP -dest 203.0.113.11 # tracker\n' >/tmp/mine.fw
cp /tmp/mine.fw /etc/pve/firewall/101.fw
ok pct snapshot 101 before
start 101
unconfined 101

step "CT 102 uses DHCP, and CT 103 is behind manually configured NAT"
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
create 103 --net0 name=eth0,bridge=vmbr1,ip=10.77.0.53/24,gw=10.77.0.1
start 102
start 103
connect lan 102 socat - TCP:192.168.10.20:7
connect login admin ssh "root@$(address_of 102)" sh
gets_through 103 lan_http

step "One command guards all three"
changes_nothing ok agentguard enable 101 102 103 --dry-run
ok agentguard enable 101 102 103 --json
json '.containers | map([.vmid, .ok, .changed]) == [[101, true, true], [102, true, true], [103, true, true]]'
json '.containers | map(any(.findings[]; .id == "nat")) == [false, false, true]'
same "the NICs with firewall=1" "$(for ct in 101 102 103; do setting $ct net0 | grep -c firewall=1 || true; done | paste -sd' ')" '1 1 0'
confined 101
confined 102
is_cut lan
carries login
online 103
blocked 103 lan_http
same "the snapshots of CT 101" "$(snapshots_of 101)" 'agentguard-base before'

step "A second enable changes nothing"
changes_nothing ok agentguard enable 101 102 103 --json
json 'all(.containers[]; .changed == false)'

step "The admin's hookscript still runs, and the admin's rule stays"
: >/tmp/phases
restart 101
same "its phases" "$(paste -sd' ' /tmp/phases)" 'pre-stop post-stop pre-start post-start'
holds "the rule stays" grep -q '^OUT DROP -dest 203.0.113.11 # tracker$' /etc/pve/firewall/101.fw

step "The container stays guarded after a rollback to a snapshot from before enable"
ok agentguard rollback 101 before --yes
await_boot 101
same "its hookscript and tags" "$(setting 101 hookscript) $(setting 101 tags)" 'local:snippets/agentguard agentguard'
notes_say 101 Guarded
confined 101

step "disable restores the hookscript and the firewall file"
ok agentguard disable 101
same "its hookscript" "$(setting 101 hookscript)" local:snippets/mine.sh
holds "the firewall file is as it was" cmp /tmp/mine.fw /etc/pve/firewall/101.fw
holds "the policy chains nothing" not grep chain $policy_file
holds "the kernel has no rules for it" not has_rules 101
unconfined 101
changes_nothing ok agentguard disable 101

step "The hookscript is restored even if it is the default chained script"
cp $policy_file /tmp/policy
policy <<<$'[defaults]\nchain = "local:snippets/mine.sh"'
ok agentguard enable 101
ok agentguard disable 101
same "its hookscript" "$(setting 101 hookscript)" local:snippets/mine.sh
ok agentguard set defaults --delete chain
policy </tmp/policy

step "A stopped container stays stopped, also after a rollback"
stop 101
ok agentguard enable 101
ok agentguard rollback 101 --yes
holds "it is down" is_down 101

step "--clear deletes agentguard's snapshots, and lists the others"
ok agentguard snapshot 101 --description 'a good day'
ok agentguard snapshots 101 --json
json '.snapshots | map(.role) | unique == ["base", "manual", "other", "start"]'
json 'any(.snapshots[]; .description == "agentguard: a good day")'
ok agentguard snapshots 101 --clear --yes
says 'these snapshots remain.*before'
same "its snapshots" "$(snapshots_of 101)" before

step "A privileged container is refused without changes, and the next container is still processed"
create 104 --unprivileged 0
changes_nothing exits 1 agentguard enable 104
says privileged
exits 1 agentguard enable 104 101
same "the snapshots of CT 101" "$(snapshots_of 101)" 'agentguard-base before'

step "create puts a sandbox behind that NAT without breaking it"
ok "${create_sandbox[@]}" 105 --bridge vmbr1 --ip 10.77.0.55/24 --ssh-key /etc/node/keys/admin.pub --cores 1 --memory 256 --json
json '.ok and .ssh == "ssh root@10.77.0.55" and (.probes | length > 0)'
found nat
same "its cores and memory" "$(setting 105 cores) $(setting 105 memory)" '1 256'
online 105
blocked 105 lan_http
