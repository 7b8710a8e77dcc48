#!/bin/bash
# Checks that snapshots never use the free space that their container, or any other, may need.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

mebibytes() { df --block-size=1M --output="$1" /srv/pool | tail -n 1; }

# leave_spare MEBIBYTES: leaves this much space in addition to the tenth that must stay free.
leave_spare() {
    rm -f /srv/pool/ballast
    btrfs --quiet filesystem sync /srv/pool
    fallocate --length "$(($(mebibytes avail) - $(mebibytes size) / 10 - $1))MiB" /srv/pool/ballast
    btrfs --quiet filesystem sync /srv/pool
}

# Runs one boot in which the guest overwrites 60 MiB. Snapshot names have a resolution of one
# second.
live() {
    start 101
    local said=$out
    ok lxc-attach --name 101 -- dd if=/dev/zero of=/root/work bs=1M count=60 conv=notrunc,fsync status=none
    stop 101
    sleep 1
    out=$said
}

of_starts() { snapshots_of 101 | grep -oE 'agentguard-[0-9]{8}-[0-9]{6}'; }

create 101 --rootfs pool:0.25
guard 101
for _ in 1 2 3 4 5; do live; done
ok pct snapshot 101 my-own
mapfile -t old < <(of_starts)
same "snapshots of starts, while there is room" ${#old[@]} 4

step "A start deletes the oldest snapshots, and no more than necessary"
leave_spare $((256 - 90))
ok agentguard check 101
says 'next start deletes the oldest'
live
says "deleted ${old[0]}, ${old[1]} to free space" 'took snapshot'
same "the oldest that are left" "$(of_starts | head -n 2 | paste -sd' ')" "${old[2]} ${old[3]}"
log_shows 101 'to free space'
holds "root got no mail" test ! -s /var/log/node/mail

step "If space is still low, the base and the newest snapshot are kept, and the shortage is reported"
newest=$(of_starts | tail -n 1)
leave_spare -200
live
says 'warning: no snapshot can be taken' '256.00 MiB for the container to rewrite its disks'
same snapshots "$(snapshots_of 101)" "$newest agentguard-base my-own"
mailed 'CT 101: no snapshot was taken.*10% to spare'
exits 1 agentguard doctor --json
found snapshot '.message | test("CT 101")'
changes_nothing one_line 'not enough free space for a snapshot' agentguard snapshot 101
nothing_locked 101

step "Without an earlier snapshot the start is refused"
leave_spare -100
create 102
ok agentguard enable 102
says 'no base snapshot, and its next start will be refused'
exits 1 agentguard check 102
says 'less than 10% free'
refused 102 'less than 10% free'
authorize_admin
changes_nothing one_line "not enough free space for the container's snapshots" "${create_sandbox[@]}"

step "Snapshots resume once there is enough free space"
rm /srv/pool/ballast
btrfs --quiet filesystem sync /srv/pool
live
says 'took snapshot'
start 102
same snapshots "$(snapshots_of 102)" agentguard-base
