#!/bin/bash
# Tests the admin commands with invalid input, failures and concurrent use.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"

# each_says REGEX VMID COMMAND...: checks the error of each command. The VMID is inserted after its
# first word.
each_says() {
    local command words before
    before=$(admin_state)
    for command in "${@:3}"; do
        read -ra words <<<"$command"
        one_line "$1" agentguard "${words[0]}" "$2" "${words[@]:1}"
    done
    holds "none of them changed anything" diff <(echo "$before") <(admin_state)
}

through_pct=(enable disable snapshot 'snapshots --clear --yes' 'rollback --yes')
under_guard=('allow 10.0.0.20' 'revoke 10.0.0.20' 'explain 10.0.0.20' quarantine release)
everything=("${through_pct[@]}" "${under_guard[@]}" snapshots)

authorize_admin
create 101
create 102
start 101
ok agentguard enable 101

step "Twenty concurrent allow commands lose no entry or comment"
policy <<<'# Ask Kim first.'
pids=()
for port in {8001..8020}; do
    agentguard allow 101 "192.168.10.20:$port" >"/tmp/allow.$port" 2>&1 &
    pids+=($!)
done
for pid in "${pids[@]}"; do holds "an allow succeeds" wait "$pid"; done
holds "none of them warns" not grep warning /tmp/allow.*
same "the entries" "$(grep -oP ':\K80\d\d' $policy_file | sort | paste -sd' ')" "$(echo {8001..8020})"
same "the first line" "$(head -n1 $policy_file)" '# Ask Kim first.'
ok agentguard status 101 --json
json '.containers[0] | .kernel == "confined" and (.doors | length) == 20'
notes_say 101 'and 8 more'
nothing_locked 101

step "An unsuitable guest produces a one-line error"
plant_guest pve1/qemu-server/200.conf <<<'memory: 512'
plant_guest pve2/lxc/300.conf <<<$'hostname: away\nhookscript: local:snippets/agentguard\nunprivileged: 1'
each_says 'there is no container 999' 999 "${everything[@]}" status
each_says 'VMID' claude "${everything[@]}" status
each_says 'virtual machine' 200 "${everything[@]}" status
each_says 'on node pve2' 300 "${everything[@]}"
each_says 'not guarded.*agentguard enable 102' 102 "${under_guard[@]}" snapshot rollback status
one_line 'in use' "${create_sandbox[@]}" 200
ok agentguard status
says '^300 +away +on pve2 +unknown'

step "A newly created guest is found, although the kernel caches the guest list of pmxcfs"
plant_guest pve2/lxc/301.conf <<<'hookscript: local:snippets/agentguard'
ok agentguard status
says '^301 '

step "A locked container produces a one-line error, but access can still be revoked"
ok pct set 101 --lock backup
each_says 'locked \(backup\).*pct unlock 101' 101 "${through_pct[@]}"
ok agentguard revoke 101 192.168.10.20
says "could not update the container's Notes"
exits 1 agentguard explain 101 192.168.10.20:8001
ok pct unlock 101
eventually "the service has caught up on its Notes" grep -q 'LAN%3A nothing' /etc/pve/lxc/101.conf

step "A bad value, a non-root user and a machine without Proxmox each produce a one-line error"
each_says '192.168.10.20/24' 101 'allow 192.168.10.20/24'
each_says 'port' 101 'allow 192.168.10.20:70000'
each_says 'no complete snapshot' 101 'rollback yesterday --yes'
for command in status doctor 'enable 101' 'create --no-verify' 'datacenter enable'; do
    # shellcheck disable=SC2086 # several words
    one_line 'needs root' setpriv --reuid nobody --regid nogroup --clear-groups agentguard $command
    one_line 'not a Proxmox VE node' unshare --mount sh -ec \
        "cp /usr/sbin/agentguard /tmp; mount -t tmpfs none /etc/pve; mount -t tmpfs none /usr/sbin; /tmp/agentguard $command"
done

step "A stray argument is neither stored nor ignored"
each_says 'is a protocol' 101 'allow 192.168.10.20 udp' 'revoke 192.168.10.20 udp' 'allow --inbound 53 udp'
each_says 'range of addresses' 101 'allow 192.168.10.30-40' 'set --allow 192.168.10.30-40'
each_says '@claude' 101 'allow claude' 'explain claude' 'set --domains claude'
ok agentguard allow 101 http://192.168.10.20:11434/
ok agentguard explain 101 192.168.10.20:11434
ok agentguard revoke 101 http://192.168.10.20:11434

step "With --json, an error is JSON on standard output"
for command in 'status 999' 'status claude' 'status --nonesuch' allow '101 status' 'enable 999'; do
    exits 2 sh -c "agentguard $command --json 2>/dev/null"
    json '.ok == false and (.error | length > 0)'
done
exits 2 agentguard disable 999 101 --dry-run --json
json '.containers | map([.vmid, .ok, has("error")]) == [[999, false, true], [101, true, false]]'
ok agentguard snapshot 101 --json
ok pct delsnapshot 101 "$(jq -r .snapshot <<<"$out")"

step "A step is printed before the next one ends, and only once"
# shellcheck disable=SC2016 # for the replacement's shell
replace /usr/sbin/pct '[ "$1" != snapshot ] || cp /tmp/piped /tmp/so-far; exec /usr/sbin/pct.real "$@"'
ok sh -c 'agentguard snapshot 101 --base --yes | cat >/tmp/piped'
restore /usr/sbin/pct
holds "the first step came through the pipe early" grep -q '^done: take snapshot' /tmp/so-far
same "repeated lines" "$(sort /tmp/piped | uniq -d)" ''

step "Nothing is destroyed without confirmation"
each_says 'add --yes' 101 rollback 'snapshot --base' 'snapshots --clear'

step "On a terminal, commands prompt, show progress and use colour"
# on_terminal STATUS ANSWER COMMAND
on_terminal() { exits "$1" env TERM=xterm sh -c "echo $2 | script --quiet --return --command '$3' /dev/null"; }
changes_nothing on_terminal 2 n 'agentguard snapshot 101 --base'
says '\[y/N\]' 'nothing was changed'
on_terminal 0 y 'agentguard snapshot 101 --base'
says $'\e\\[32mthe present state' $'take snapshot .*\e\\[2K'
ok agentguard snapshot 101
omits $'\e'

step "A dry run lists its steps without performing them"
for command in disable 'allow 10.0.0.20' 'revoke --inbound 22' snapshot 'snapshot --base' 'snapshots --clear' rollback quarantine; do
    read -ra words <<<"$command"
    changes_nothing ok agentguard "${words[0]}" 101 "${words[@]:1}" --dry-run --json
    json '.ok and .dry_run and (.steps | length > 0)'
done
changes_nothing ok "${create_sandbox[@]}" --dry-run
says '^would create CT 100'

step "revoke warns if the target is still reachable"
ok agentguard allow 101 10.0.0.0/24
exits 1 agentguard revoke 101 10.0.0.20 --json
found still-open
