# shellcheck shell=bash disable=SC2154,SC2016 # checks.sh has $out; the guest expands its own code
# Helpers for the scenarios that test `diff`, `cp`, `clone` and `run`. Source this file after
# all.sh.

# in_guest CT SHELL-CODE: runs the code as root in the container.
in_guest() { ok agentguard exec "$1" --user root -- bash -ec "$2"; }

# sandbox VMID [OPTION VALUE]...: creates and starts a guarded container that uses DHCP.
sandbox() {
    create "$1" --net0 name=eth0,bridge=vmbr0,ip=dhcp --hookscript local:snippets/agentguard "${@:2}"
    start "$1"
}

new_base() { ok agentguard snapshot "$1" --base --yes; }

# Lists everything that a copy, or a mount of a container's files, could leave behind.
inventory() {
    ls /etc/pve/lxc/ /etc/pve/firewall/
    grep --no-messages '^\[' "$policy_file" || true
    grep --no-messages '^lock:' /etc/pve/lxc/*.conf || true
    find /etc/pve/priv/lock -name 'firewall-*' -o -name 'agentguard-*' 2>/dev/null || true
    find /srv/pool/images -mindepth 2 -maxdepth 2 2>/dev/null | sort
    find /var/lib/agentguard/{copies/*.json,runs/open} /run/agentguard/keys-* -type f 2>/dev/null || true
    kernel_rules --terse | grep -oP 'veth\d+i0' | sort -u
    findmnt --list --noheadings --output TARGET | grep -E 'agentguard|/lxc/' || true
    pgrep --list-full --full 'volume-helper|internal files' || true
    find /srv/pool -name disk.raw -exec losetup --associated {} ';'
    if [ -e /dev/vdb ]; then
        lvs --noheadings --options lv_name,lv_active 2>/dev/null || true
        [ ! -e /dev/zfs ] || zfs list -H -t all -o name
    fi
}

take_stock() { stock=$(inventory); }

is_as_before() { [ "$(inventory)" = "$stock" ]; }

nothing_is_left() { holds "nothing is left behind" diff <(echo "$stock") - <<<"$(inventory)"; }

# manifest VMID: prints one line for each entry below /srv/tree, without timestamps, using the
# guest's tools.
manifest() {
    lxc-attach --name "$1" --clear-env -- /bin/bash -c 'PATH=/usr/bin; shopt -s globstar dotglob
        stat -c "%N %F %a %u:%g" /srv/tree/** | tr -d "\047"; find /srv/tree -type f -exec sha256sum {} + | sed -E "s/(.*)  (.*)/\2 \1/"' |
        sed 's| *$||; s/regular empty file/regular file/' | sort
}

# finds_random_changes VMID SEED: takes a new base snapshot, and checks that `diff` finds random
# changes.
finds_random_changes() {
    local script=/opt/tests/scenarios/lib/random-changes before expected_paths
    ok sh -c "agentguard exec $1 --user root -- bash -s $2 ${3:-200} build <$script"
    new_base "$1"
    before=$(manifest "$1")
    ok sh -c "agentguard exec $1 --user root -- bash -s $2 ${3:-200} change <$script"
    expected_paths=$(comm -3 <(echo "$before") <(manifest "$1") | awk '{ print $1 }' | sort -u)
    holds "the script changed something" test "$(wc -l <<<"$expected_paths")" -gt 10
    ok agentguard diff "$1" --all --json --path /srv/tree
    holds "diff finds exactly the changes of seed $2" diff <(echo "$expected_paths") <(jq -r '.files[].path' <<<"$out" | sort)
}

# works_on STORAGE:SIZE LINKED: tests `diff`, `cp`, `clone` and `run` on that storage.
works_on() {
    sandbox 101 --rootfs "$1" --mp0 "$1,mp=/data"
    in_guest 101 'echo base >/data/state'
    finds_random_changes 101 1 40
    in_guest 101 'echo later >/data/state'
    mkdir -p /root/in
    echo task >/root/in/task

    step "A copy is made from the base, regardless of later changes to its source"
    ok agentguard clone 101 110 --json
    json ".linked == $2"
    ok agentguard cp 110:/data/state /root/state
    same "the copy's state" "$(cat /root/state)" base
    ok agentguard destroy 110 --yes
    take_stock

    step "diff and cp"
    ok agentguard diff 101 --patch /data
    says '^-base' '^\+later'
    ok agentguard cp 101@base:/data/state 101:/data/restored
    in_guest 101 'grep -x base /data/restored'
    nothing_is_left

    step "run"
    ok agentguard run 101 -- sh -c 'cat /data/state; echo new >/etc/cron.d'
    says '^base$' 'added +/etc/cron.d'
    omits 'hostname|/data/state'
    ok agentguard run 101 --copy /root/in:/srv/in --out /srv/in:/root/out -- sh -c 'echo done >>task'
    says 'changed +/srv/in/task'
    same "the result" "$(paste -s /root/out/task)" $'task\tdone'
    nothing_is_left

    step "A stopped container"
    stop 101
    take_stock
    ok agentguard diff 101
    says 'added +/data/restored'
    nothing_is_left
    start 101
}

# nothing_will_be_left: waits for the service to clean up, and prints what remains if it does not.
nothing_will_be_left() {
    local deadline=$((SECONDS + 40))
    until is_as_before || [ $SECONDS -ge $deadline ]; do sleep 0.1; done
    nothing_is_left
    is_as_before || abort "the service did not clean up"
}
