#!/bin/bash
# Measures how long `run` takes to start its command, and compares `diff` with `diff -rq`.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=../scenarios/lib/copies.sh
. "$(dirname "$0")/../scenarios/lib/copies.sh"

# The node's default pool is too small for this benchmark.
truncate --size 16G /var/lib/node/big.img
ok mkfs.btrfs --quiet /var/lib/node/big.img
mkdir -p /srv/big
ok mount -o loop,discard /var/lib/node/big.img /srv/big
printf '\nbtrfs: big\n\tpath /srv/big\n\tcontent rootdir,images\n' >>/etc/pve/storage.cfg

root_of() { echo /srv/big/images/"$1"/subvol-"$1"-disk-0.subvol; }

# fill VMID FILES KIBIBYTES: creates the files, 500 to a directory.
fill() {
    perl -e 'my ($root, $files, $size) = @ARGV; chdir $root or die $!; $) = $> = 100000;
        for (0 .. $files - 1) { my $in = "data/" . int($_ / 500); mkdir for "data", $in; open(my $file, ">", "$in/$_") or die $!; print $file "x" x ($size << 10) }' \
        "/proc/$(init_of "$1")/root" "$2" "$3"
}

# filled VMID FILES KIBIBYTES DISK: creates a container with those files. A DISK of 0 selects a
# subvolume, and any other size a raw image.
filled() {
    sandbox "$1" --rootfs "big:$4"
    fill "$@"
    new_base "$1"
}
filled 101 20000 20 1
filled 102 20000 200 5
# The baseline is what an admin would do by hand: a linked clone of a template with the same data.
ok agentguard clone 101 103
ok agentguard disable 103
ok pct template 103

has_route() { grep -qP '^\S+\t00000000' "/proc/$1/net/route"; }

by_hand() {
    local init
    pct clone 103 110 --full 0 && pct start 110 || return
    init=$(init_of 110)
    until has_route "$init"; do sleep 0.01; done
}

once() {
    local start=$EPOCHREALTIME began
    if [ "$1" = by-hand ]; then
        timed by-hand by_hand
        ok pct destroy 110 --force
        return
    fi
    began=$(agentguard run "$1" -- bash -c 'echo $EPOCHREALTIME' 2>/tmp/report </dev/null) || abort "$(cat /tmp/report)"
    sample "run-$1" <<<"$(calculate "($began - $start) * 1000")"
}
interleave 7 once by-hand 101 102
ratio 'run until its command, against pct clone, pct start and the network, ms' run-101 by-hand '<= 1.1'
ratio 'with ten times the data' run-102 run-101 '<= 1.2'

change_100() { in_guest "$1" 'for n in $(seq 100); do printf y | dd of=/data/$((n * 97 / 500))/$((n * 97)) conv=notrunc status=none; done'; }

compare() {
    if [ "$1" = plain ]; then
        timed plain sh -c "diff -rq --no-dereference $(echo /srv/big/images/106/*@agentguard-base*) $(root_of 106); [ \$? = 1 ]"
    else
        timed "diff-$1" agentguard diff "$1" --path /data
    fi
    same "the changed files that it found" "$(grep -c /data/ /tmp/timed)" 100
}
ok agentguard destroy 102 --yes
filled 104 50000 1 0
filled 105 500000 1 0
filled 106 100000 4 0
for vmid in 106 104 105; do change_100 $vmid; done
interleave 5 compare plain 106 104 105
ratio 'diff of 400 MB in 100,000 files, 100 changed, against diff -rq, ms' diff-106 plain '<= 0.5'
ratio 'diff of 500,000 files, against 50,000' diff-105 diff-104 '<= 10'
/usr/bin/time --format %M --output /tmp/peak agentguard diff 105 >/dev/null
result 'its largest process, MiB' "$(calculate "$(cat /tmp/peak) / 1024" 1)" '< 200'
