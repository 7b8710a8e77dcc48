#!/bin/bash
# Kills the snapshot helper at each of its writes to the config.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

helper=/usr/share/agentguard/snapshot-helper
policy <<<$'[defaults]\nkeep = 1'
create_flooder 101
guard 101
for _ in 1 2; do
    start 101
    stop 101
done

# An incomplete snapshot may remain until the next start, but a lock must not.
while_taking=0 while_pruning=0
for ((n = 1; ; n++)); do
    step "At write $n"
    replace $helper "[ \"\$1\" = take ] || exec $helper.real \"\$@\"
exec strace -o /tmp/trace -e trace=rename -e inject=rename:signal=KILL:when=$n $helper.real \"\$@\""
    attempt pct start 101
    restore $helper
    was_killed || break
    # Proxmox leaves this temporary file behind whenever it is killed, and never reads it.
    find /etc/pve/ -regex '.*\.tmp\.[0-9]+' -delete
    if [ $status = 0 ]; then
        [[ $out != *'could not delete'* ]] || while_pruning=$((while_pruning + 1))
        holds "the snapshot is there" grep -qF "[$(grep -oP 'took snapshot \K\S+' <<<"$out")]" /etc/pve/lxc/101.conf
        stop 101
    else
        while_taking=$((while_taking + 1))
        says 'refusing.*101' snapshot
    fi
    holds "no lock is left" not grep -E '^lock:' /etc/pve/lxc/101.conf
    start 101
    nothing_locked 101
    stop 101
done
holds "it was killed while pruning, which stops no start" test $while_pruning -gt 0
holds "and while taking, which does" test $while_taking -gt 1
stop 101

step "If both the hook and the helper are killed, doctor suggests a fix"
replace $helper "strace -o /tmp/trace -e trace=rename -e inject=rename:signal=KILL:when=2 $helper.real \"\$@\"; kill -KILL \$PPID"
fails pct start 101
restore $helper
find /etc/pve/ -regex '.*\.tmp\.[0-9]+' -delete
fails pct start 101
says 'locked \(snapshot'
attempt agentguard doctor
says 'pct unlock 101'
ok pct unlock 101
start 101
flooding
stop 101
ok pct rollback 101 agentguard-base
nothing_leaked
nothing_left 101
