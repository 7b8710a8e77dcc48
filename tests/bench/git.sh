#!/bin/bash
# Measures what a 200 MB repository adds to `git agentguard run`.
# shellcheck disable=SC2016 # the wrapper expands it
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
# Record the peak memory use of each command on the node.
replace /usr/sbin/agentguard 'exec /usr/bin/time --append --output /root/memory --format %M "$0.real" "$@"'

once() {
    if [ "$1" = clone ]; then
        timed clone git clone --quiet --no-local /root/200 /srv/pool/clone
        rm -rf /srv/pool/clone
        return
    fi
    : >/root/memory
    timed "$1" "${laptop[@]}" git -C "/root/$1" agentguard run box --name "round-$RANDOM" -- touch new
    sort --numeric-sort /root/memory | tail -n 1 | sample "memory-$1"
}
interleave 3 once clone 1 200
added=$(calculate "$(median 200) - $(median 1)" 0)
result "time that 200 MB add, against git clone --no-local, ms ($added / $(calculate "$(median clone)" 0))" \
    "$(calculate "$added / $(median clone)")" '<= 1.5'
ratio "the node's peak memory use with 200 MB, against 1 MB, KiB" memory-200 memory-1 '<= 1.1'
