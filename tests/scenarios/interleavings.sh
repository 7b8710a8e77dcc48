#!/bin/bash
# Tests concurrent operations in the orders that are most likely to go wrong.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

# The quarantine may have frozen the container before it had an address to send probes from.
boots_when_thawed() { thaw 101 && has_booted 101; }

cut_off_until_released() {
    eventually "it has booted" boots_when_thawed
    blocked 101 public_host lan_http
    ok agentguard release 101
    confined 101
}

create 101
start 101
gets_through 101 "${everyday_probes[@]}" public_host
guard 101
stop 101

step "A quarantine during a slow pre-start"
helper=/usr/share/agentguard/snapshot-helper
replace $helper "touch /tmp/snapshotting; sleep 3; exec $helper.real \"\$@\""
pct start 101 >/tmp/start.log 2>&1 &
starter=$!
eventually "pre-start is at its snapshot" test -e /tmp/snapshotting
ok agentguard quarantine 101
holds "the start succeeds" wait $starter
restore $helper
cut_off_until_released

step "A quarantine that overtakes a pre-start that is waiting for the lock"
stop 101
lock=/run/agentguard/101.lock
hook_waits() { hook=$(pgrep --full 'agentguard 101 pre-start$') && grep -qx $lock <<<"$(readlink "/proc/$hook"/fd/*)"; }
exec 5>>$lock
holds "the lock is ours" flock --wait 10 5
pct start 101 >/tmp/start.log 2>&1 5>&- &
starter=$!
eventually "pre-start waits for the lock" hook_waits
kill -STOP "$hook"
exec 5>&-
# Its snapshot has to wait for the start.
agentguard quarantine 101 >/tmp/quarantine.log 2>&1 &
quarantiner=$!
eventually "the quarantine is recorded" grep -q quarantine=1 /etc/pve/firewall/101.fw
kill -CONT "$hook"
holds "the start succeeds" wait $starter
holds "the quarantine succeeds" wait $quarantiner
holds "its mark still says so" grep -q quarantine=1 /etc/pve/firewall/101.fw
cut_off_until_released

step "A quarantine while disable is running"
cp /usr/sbin/pct /tmp/pct
# shellcheck disable=SC2016 # the mock expands it
replace /usr/sbin/pct '[ "$1" != set ] || [ -e /tmp/setting ] || { touch /tmp/setting; sleep 3; }; exec /tmp/pct "$@"'
agentguard disable 101 >/tmp/disable.log 2>&1 &
disabler=$!
eventually "disable has made its checks" test -e /tmp/setting
ok agentguard quarantine 101
wait $disabler || true
holds "disable gives way" grep -q 'is quarantined; first run' /tmp/disable.log
restore /usr/sbin/pct
blocked 101 public_host lan_http
same "its hookscript" "$(setting 101 hookscript)" local:snippets/agentguard
ok agentguard release 101

step "A subnet is removed and added again, with a start in between"
subnet=203.0.113.65/28
is_local() { grep -q 203.0.113.64/28 <<<"$(kernel_rules)"; }
ip address add $subnet dev vmbr0
eventually "the subnet is local" is_local
stop 101
ip address delete $subnet dev vmbr0
sleep 1
start 101
holds "the subnet is internet" not is_local
sleep 1
ip address add $subnet dev vmbr0
eventually "the subnet is local again" is_local

step "A chained hookscript restarts its own container"
cat >/var/lib/vz/snippets/again.sh <<'SCRIPT'
#!/bin/sh
echo "$2" >>/tmp/phases
# A wrapper's call, which must not loop.
agentguard "$1" "$2"
if [ "$2" = pre-start ] && [ ! -e /tmp/again ]; then
    touch /tmp/again
    setsid -f sh -c "while [ ! -e /tmp/now ]; do sleep 0.1; done; pct stop $1; pct start $1; touch /tmp/done" >/tmp/again.log 2>&1
fi
SCRIPT
chmod +x /var/lib/vz/snippets/again.sh
stop 101
policy <<<$'[container.101]\nchain = "local:snippets/again.sh"'
start 101
touch /tmp/now
eventually "it has been restarted" test -e /tmp/done
holds "that start took a snapshot" grep -q 'took snapshot' /tmp/again.log
same "its phases" "$(paste -sd' ' /tmp/phases)" 'pre-start post-start pre-stop post-stop pre-start post-start'

step "Three concurrent creates get distinct VMIDs and keys"
pids=()
for name in one two three; do
    ssh-keygen -q -t ed25519 -N '' -C "key-$name" -f "/tmp/$name"
    "${create_sandbox[@]}" --no-verify --hostname $name --ssh-key "/tmp/$name.pub" --json >"/tmp/$name.json" &
    pids+=($!)
done
for pid in "${pids[@]}"; do holds "a create succeeds" wait "$pid"; done
for name in one two three; do
    ok pct exec "$(jq .vmid "/tmp/$name.json")" -- sh -c 'hostname; grep -o "key-.*" /root/.ssh/authorized_keys'
    same "its hostname and keys" "$out" "$name"$'\n'"key-$name"
done
