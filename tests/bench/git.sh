#!/bin/bash
# Measures what a 200 MB repository adds to `git agentguard run`.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=../scenarios/lib/laptop.sh
. "$(dirname "$0")/../scenarios/lib/laptop.sh"

set_up_laptop
create 101 --hostname box --net0 name=eth0,bridge=vmbr0,ip=dhcp
guard 101
start 101
add_git 101
ok agentguard snapshot box --base --yes
stop 101
for size in 1 200; do
    git init --quiet /root/$size
    head --bytes ${size}MB /dev/urandom | split --bytes 100kB --suffix-length 3 - /root/$size/file-
    git -C /root/$size add --all
    git -C /root/$size commit --quiet --message first
    git -C /root/$size repack -adq
done

once() {
    if [ "$1" = clone ]; then
        timed clone git clone --quiet --no-local /root/200 /srv/pool/clone
        rm -rf /srv/pool/clone
        return
    fi
    timed "$1" "${laptop[@]}" git -C "/root/$1" agentguard run box --name "round-$RANDOM" -- touch new
}
interleave 3 once clone 1 200
added=$(calculate "$(median 200) - $(median 1)" 0)
result "time that 200 MB add, against git clone --no-local, ms ($added / $(calculate "$(median clone)" 0))" \
    "$(calculate "$added / $(median clone)")" '<= 1.5'

# Sample agentguard's own processes. The resource usage of `run` would include the guest's git.
for size in 1 200; do
    once $size &
    round=$!
    while [ -d /proc/$round ]; do
        for pid in $(pgrep --full '^(/usr/sbin/)?agentguard (run|internal (git|files)) '); do
            awk '/^VmHWM/ { print $2 }' "/proc/$pid/status" 2>/dev/null || true
        done
        sleep 0.02
    done | sort --numeric-sort | tail -n 1 | sample "memory-$size"
    holds "the run succeeded" wait $round
done
ratio "the node's peak memory use with 200 MB, against 1 MB, KiB" memory-200 memory-1 '<= 1.1'
