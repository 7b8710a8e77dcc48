#!/bin/bash
# Kills start-host, post-start and post-stop at each of their steps.
# slow: 30 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
create_flooder 101
guard 101
start 101
stop 101

for ((n = 1; ; n++)); do
    step "start-host, at step $n: the container never runs"
    kill_in start-host $n
    attempt lxc-start --name 101
    restore /usr/lib/agentguard/agentguard-hook
    was_killed || break
    holds "the start failed" test $status != 0
    eventually "LXC has cleared up" not pgrep --full 'lxc monitor.* 101'
done
holds "it was killed at many steps, not $n" test $n -gt 10
flooding
stop 101

for ((n = 1; ; n++)); do
    step "post-start, at step $n: the container runs confined"
    kill_in post-start $n
    sh -c '[ -n "$(lxc-info -pHn 101)" ] || pct start 101; /var/lib/vz/snippets/agentguard 101 post-start; true' >/dev/null 2>&1
    restore /usr/lib/agentguard/agentguard-hook
    was_killed || break
    await_confined 101
done
holds "it was killed at all" test $n -gt 1
flooding

for ((n = 1; ; n++)); do
    step "post-stop, at step $n: the next start works"
    kill_in post-stop $n
    stop 101
    eventually "the hook has ended" has_ended
    restore /usr/lib/agentguard/agentguard-hook
    was_killed || break
    # The service removes what is left, but a start need not wait for that.
    [ $((n % 4)) != 1 ] || nothing_left 101
    start 101
done
holds "it was killed at several steps, not $n" test $n -gt 4
nothing_leaked
nothing_left 101
