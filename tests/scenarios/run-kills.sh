#!/bin/bash
# Kills `run` and `create` at many steps. A run's work must be delivered or kept, and a new
# container must be completed or removed.
# slow: 35 s
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/runs.sh
. "$(dirname "$0")/lib/runs.sh"

sandbox 101
mkdir /root/in
take_stock

is_settled() { no_run_is_active && ! compgen -G '/var/lib/agentguard/copies/*.json' >/dev/null; }

# killed_at STEP COMMAND...: fails if the command has fewer steps.
# Each read, write and program runs on a new thread, so the Nth thread is the Nth step.
killed_at() {
    strace -o /tmp/trace -e trace=clone3 -e inject=clone3:signal=KILL:when="$1" "${@:2}" </dev/null >/root/said 2>&1 || true
    grep -q 'killed by SIGKILL' /tmp/trace
}

step "kill -9 at each step of a run"
kept=0 delivered=0 unstarted=0
for ((nth = 5; ; nth += ${KILL_STRIDE:-23})); do
    rm -rf /root/out
    killed_at $nth agentguard run 101 --copy /root/in:/srv/work --out /srv/work:/root/out -- sh -c 'echo hours >file; echo wrote' || break
    eventually "the service has finished the run that was killed at step $nth" is_settled
    if [ -e /etc/pve/lxc/100.conf ]; then
        kept=$((kept + 1))
        holds "the kept copy is stopped" is_down 100
        ! grep -qx wrote /root/said || holds_work 100
        ok agentguard destroy 100 --yes
    elif grep -qx wrote /root/said; then
        delivered=$((delivered + 1))
        same "the work after a kill at step $nth" "$(cat /root/out/file)" hours
    else
        unstarted=$((unstarted + 1))
    fi
    nothing_will_be_left
done
ok cat /root/said
says 'ended with status 0'
holds "each outcome occurred: $unstarted not started, $kept kept, $delivered delivered" test $((unstarted * kept * delivered)) -gt 0

step "The node crashes during a clone"
ok systemctl stop agentguard
for ((nth = 5; ; nth += 5)); do
    killed_at $nth agentguard clone 101 100 || abort "the clone was never killed after Proxmox had made the copy"
    eventually "its helper has ended" flock --nonblock /var/lib/agentguard/copies/100.lock true
    [ ! -e /etc/pve/lxc/100.conf ] || break
    ok agentguard internal reap
done
ok pct set 100 --lock create
ok pct set 101 --lock disk
ok systemctl start agentguard
nothing_will_be_left

step "A create that is killed during its installation is removed"
authorize_admin
echo 'touch /began; sleep 1000' >/root/setup
agentguard create --disk 0 --no-verify "${verify_targets[@]}" --template "$template" --setup /root/setup >/root/said 2>&1 &
eventually "the setup runs" sh -c 'pct exec 100 -- test -e /began 2>/dev/null'
holds "its policy is open" grep -q learn $policy_file
kill -KILL $!
nothing_will_be_left
