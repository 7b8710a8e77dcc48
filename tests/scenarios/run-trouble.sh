#!/bin/bash
# Checks that however a run ends, its work is delivered or kept, and no other container is affected.
# slow: 40 s
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/runs.sh
. "$(dirname "$0")/lib/runs.sh"

if [ "$NODE_BOOT" != 1 ]; then
    step "After a reboot of the node, only the copy with undelivered work remains"
    eventually "the service has finished the runs" no_run_is_active
    same "the containers" "$(echo /etc/pve/lxc/*)" '/etc/pve/lxc/100.conf /etc/pve/lxc/101.conf'
    holds_work 100
    holds "the other copy's section is gone" not grep -q 'container.102' $policy_file
    exit
fi

sandbox 101
ok agentguard allow 101 192.168.10.20:11434
take_stock

step "Ten concurrent runs"
runners=()
for n in {1..10}; do
    agentguard run 101 -- sh -c 'hostname; curl -sS http://192.168.10.20:11434/' >"/root/said.$n" 2>"/root/report.$n" &
    runners+=($!)
done
for runner in "${runners[@]}"; do holds "a run succeeds" wait "$runner"; done
cat /root/report.*
same "answers from the allowed host" "$(cat /root/said.* | grep -c 'hello from lanhost')" 10
nothing_is_left

step "The output path is taken during the run"
begin --out /srv/work:/root/taken
exits 125 agentguard run 101 --out /srv/work:/root/taken -- true
says 'will write to'
echo mine >/root/taken
finish 125
same "the admin's file" "$(cat /root/taken)" mine
ok sh -c "$(grep -oP 'to copy its work out: \K.*' <<<"$out")"
same "the work, by the printed command" "$(cat /root/taken.recovered/file)" hours
exits 2 agentguard destroy 100
says '/srv/work was not copied out'
ok agentguard destroy 100 --yes

step "Ctrl-C"
begin
kill -INT $runner
ended 130
nothing_is_left

step "After kill -9, a copy with --keep is stopped and kept, with the files that it had in memory"
mkdir /root/in
work=/dev/shm/work begin --keep --copy /root/in:/dev/shm/work
kill -KILL $runner
eventually "the service has kept the copy" last_run_is '.state == "interrupted" and .kept != null'
holds "it is stopped" is_down 100
holds_work 100 /var/lib/agentguard-run/dev/shm/work
ok pct destroy 100
eventually "the run no longer lists it" last_run_is '.kept == null'
nothing_is_left

step "An active run is not reaped, and survives the loss of the base and of the source's state in /run"
begin --out /srv/work:/root/alive --report /root/report
rm -rf /run/agentguard
ok agentguard internal reap
new_base 101
finish 0
says 'changed +/srv/work/file' 'removed files are not listed'
same "the work" "$(cat /root/alive/file)" hours
take_stock

step "A quarantined copy is kept"
work=/dev/shm/work begin --out /dev/shm/work:/root/evidence
ok agentguard set 100 --egress none
ok agentguard quarantine 100
ended 125
says 'kept, because it is quarantined'
holds "nothing came out" test ! -e /root/evidence
holds_work 100 /dev/shm/work
holds "it stays as tight as the admin made it" grep -q 'egress = "none"' $policy_file
ok agentguard release 100
ok agentguard destroy 100 --yes

step "A container that has reused the copy's VMID is not touched, by the run or by the service"
for signal in CONT KILL; do
    begin --out /srv/work:/root/never
    kill -STOP $runner
    ok agentguard destroy 100 --yes
    sandbox 100 --hostname ct101-run-100 --description 'agentguard copy 0123456789abcdef'
    init=$(init_of 100)
    kill -$signal $runner
    eventually "the run has ended" no_run_is_active
    same "its first process" "$(init_of 100)" "$init"
    holds "it is not frozen" not is_frozen 100
    ok agentguard destroy 100 --yes
done
nothing_is_left

step "A failure while keeping the copy does not leave it running"
begin --keep
cp $policy_file /root/policy
echo 'not TOML' >>$policy_file
finish 125
holds "it is stopped" is_down 100
cp /root/policy $policy_file
eventually "the service completes the hand-over" last_run_is '.state == "failed"'
ok agentguard destroy 100 --yes

step "The copy of a dead run is frozen until it can be destroyed"
begin
ok pct set 100 --lock backup
kill -KILL $runner
eventually "it is frozen" is_frozen 100
ok pct unlock 100
nothing_will_be_left

step "The node crashes during two runs"
ok systemctl stop agentguard
begin --out /srv/work:/root/lost
kill -STOP $runner
first=$runner
begin
kill -KILL $runner $first
stop 100
stop 102
ok pct set 102 --lock snapshot
reboot_node
