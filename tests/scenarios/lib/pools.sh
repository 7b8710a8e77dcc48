# shellcheck shell=bash disable=SC2154 # checks.sh has $out
# Helpers for the scenarios that use a small pool on a real storage back end. Source this file after
# all.sh.

# add_storage LINE...: adds a section to storage.cfg.
add_storage() {
    printf '\n%s\n' "$1" >>/etc/pve/storage.cfg
    printf '\t%s\n' "${@:2}" 'content rootdir' >>/etc/pve/storage.cfg
}

# fills VMID FILE MEBIBYTES
fills() {
    ok lxc-attach --name "$1" -- sh -c "rm -f $2; sync; dd if=/dev/zero of=$2 bs=1M count=$3 conv=fsync status=none"
}

# churn STORAGE PERCENT-FREE-COMMAND: CT 101 rewrites 100 MiB in each of twenty boots, which is more
# than twice the size of the pool. Meanwhile, the unguarded CT 102 writes to the same pool.
churn() {
    local life free least=100 deletions=0
    create 102 --mp0 "$1:0.03125,mp=/data"
    start 102
    fills 102 /data/work 16
    create 101 --rootfs "$1:0.21875"
    guard 101
    policy <<<$'[defaults]\nkeep = 30'
    for life in {1..20}; do
        step "Life $life"
        start 101
        says 'took snapshot'
        if grep -q 'to free space' <<<"$out"; then deletions=$((deletions + 1)); fi
        fills 101 /root/work 100
        fills 102 /data/work 16
        free=$("$2")
        holds "the pool has $free% free, which is at least 10%" test "$free" -ge 10
        least=$((free < least ? free : least))
        # `pct stop` would be much slower under emulation.
        ok lxc-stop --kill --name 101
        eventually "CT 101 is down" is_down 101
    done
    echo "$deletions starts made room, and the pool never had less than $least% free"
    holds "most starts had to make room" test $deletions -gt 10
}

# Asserts that the base snapshot survived `churn`, and that the container is still guarded after a
# rollback to it.
rolls_back() {
    start 101
    ok lxc-attach --name 101 -- test -e /root/work
    ok agentguard rollback 101 --yes
    await_boot 101
    exits 1 lxc-attach --name 101 -- test -e /root/work
    gets_through 102 lan_http
    gets_through 101 public_host
    blocked 101 lan_http
    nothing_locked 101
}
