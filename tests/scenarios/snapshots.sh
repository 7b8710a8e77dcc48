#!/bin/bash
# Checks that a container can always be rolled back to its state before the current boot.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

dated='agentguard-[0-9]{8}-[0-9]{6}'

# Snapshot names have a resolution of one second.
next_start() {
    stop "$1"
    sleep 1
    start "$1"
}

step "The first guarded start takes the base snapshot, before the guest runs"
create 101
ok pct snapshot 101 my-own
guard 101
start 101
same snapshots "$(snapshots_of 101)" 'agentguard-base my-own'
nothing_locked 101

step "A file written after the start is gone after a rollback"
ok pct exec 101 -- touch /root/damage
ok pct rollback 101 agentguard-base
start 101
exits 1 pct exec 101 -- test -e /root/damage
same "snapshots straight after a rollback" "$(snapshots_of 101)" 'agentguard-base my-own'

step "A later snapshot contains the changes of the previous boot, and none of the current boot"
ok pct exec 101 -- sh -c 'printf "#!/bin/sh\necho boot >>/root/boots\n" >/etc/rc.early; chmod +x /etc/rc.early'
next_start 101
eventually "the guest noted its boot" pct exec 101 -- test -s /root/boots
first=$(snapshots_of 101 | grep -oE "$dated")
ok pct rollback 101 "$first" --start 1
await_boot 101
eventually "the guest noted its boot" pct exec 101 -- test -s /root/boots
same "boots that the disk remembers" "$(pct exec 101 -- cat /root/boots)" boot

step "The base, the day's first snapshot, the newest two and the admin's snapshots are kept"
policy <<<$'[defaults]\nkeep = 2'
made=("$first")
for _ in 1 2 3 4; do
    next_start 101
    made+=("$(snapshots_of 101 | grep -oE "$dated" | tail -n 1)")
done
same "different snapshots made" "$(printf '%s\n' "${made[@]}" | sort -u | wc -l)" 5
# If midnight has passed, there are two "first of the day" snapshots.
kept=$({
    printf '%s\n' "${made[@]}" | awk -F- '!day[$2]++'
    printf '%s\n' "${made[@]: -2}" agentguard-base my-own
} | sort -u | paste -sd' ')
same snapshots "$(snapshots_of 101)" "$kept"
nothing_locked 101

step "Another task's lock is kept, and causes only a warning if a snapshot exists"
stop 101
ok pct set 101 --lock mounted
start 101
says mounted
ok grep -x 'lock: mounted' /etc/pve/lxc/101.conf

step "On storage without snapshot support: required, best-effort and off"
create 102 --rootfs local:0
guard 102
refused 102 snapshot best-effort
policy <<<$'[container.102]\nsnapshots = "best-effort"'
start 102
says snapshot
policy <<<$'[container.102]\nsnapshots = "off"'
restart 102
same snapshots "$(snapshots_of 102)" ''
