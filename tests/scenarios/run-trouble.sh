#!/bin/bash
# However a `run` ends, its copy goes, and no other container does.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

# begin: a run in the background, once its command has started. Its copy is CT 100.
begin() {
    rm -f /root/said
    env --default-signal agentguard run 101 "$@" -- sh -c 'echo ready; sleep 1000' >/root/said 2>&1 &
    runner=$!
    eventually "its command runs" grep -qs ready /root/said
}

# ended STATUS
ended() {
    status=0
    wait "$runner" || status=$?
    out=$(cat /root/said)
    same "its status" $status "$1"
}

no_record() { [ ! -e /var/lib/agentguard/copies/100.json ]; }

if [ "$NODE_BOOT" != 1 ]; then
    step "After a reboot of the node"
    eventually "the copy is gone" no_record
    same "the containers" "$(ls /etc/pve/lxc/)" 101.conf
    holds "its section is gone" not grep -q 'container.100' $policy_file
    nothing_locked 101
    exit
fi

sandbox 101
ok agentguard allow 101 192.168.10.20:11434
mkdir /root/in
take_stock

step "Ten at once"
runners=()
for n in {1..10}; do
    agentguard run 101 -- sh -c 'hostname; curl -sS http://192.168.10.20:11434/' >"/root/said.$n" 2>"/root/report.$n" &
    runners+=($!)
done
for runner in "${runners[@]}"; do holds "a run succeeds" wait "$runner"; done
cat /root/report.*
same "answers from the allowed host" "$(cat /root/said.* | grep -c 'hello from lanhost')" 10
nothing_is_left

step "A place for the output that was taken meanwhile"
begin --out /etc:/root/taken
echo mine >/root/taken
kill -INT $runner
ended 125
same "the admin's file" "$(cat /root/taken)" mine
ok agentguard destroy 100 --yes

step "Ctrl-C"
begin
kill -INT $runner
ended 130
nothing_is_left

step "kill -9 at each step"
# It does each read, write and program on a thread of its own, so its Nth thread is its Nth step.
kills=0
for ((nth = 5; ; nth += ${KILL_STRIDE:-13})); do
    rm -rf /root/out
    strace -o /tmp/trace -e trace=clone3 -e inject=clone3:signal=KILL:when=$nth \
        agentguard run 101 --copy /root/in:/in --out /in:/root/out -- true </dev/null >/root/said 2>&1 || true
    grep -q 'killed by SIGKILL' /tmp/trace || break
    kills=$((kills + 1))
    eventually "nothing is left after a kill at step $nth" is_as_before
done
ok cat /root/said
says 'ended with status 0'
holds "it was killed often, $kills times" test $kills -ge 8

step "A quarantined copy stays"
begin --out /etc:/root/evidence
ok agentguard set 100 --egress none
ok agentguard quarantine 100
ended 125
says 'kept, because it is quarantined'
holds "nothing came out" test ! -e /root/evidence
holds "it stays as tight as the admin made it" grep -q 'egress = "none"' $policy_file
ok agentguard release 100
ok agentguard destroy 100 --yes

step "So it does after a kill"
ok systemctl stop agentguard
begin
kill -KILL $runner
ok agentguard quarantine 100
ok systemctl start agentguard
eventually "the service has looked at it" no_record
ok agentguard release 100
ok agentguard destroy 100 --yes

step "Another container with the copy's VMID and name stays"
ok systemctl stop agentguard
begin
kill -KILL $runner
destroy 100
create 100 --hostname ct101-run-100 --hookscript local:snippets/agentguard --description 'agentguard copy 0123456789abcdef'
ok systemctl start agentguard
eventually "the service has looked at it" no_record
ok pct destroy 100
ok agentguard set 100 --reset
nothing_is_left

step "The node goes down in the middle of a clone"
ok systemctl stop agentguard
begin
kill -KILL $runner
stop 100
ok pct set 100 --lock create
ok pct set 101 --lock disk
reboot_node
