#!/bin/bash
# Checks that `exec`, `run` and `create` start a command only in a confined container.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

probe_both='curl -s -m 1 http://192.168.10.20/; curl -s -m 10 http://198.51.100.10/'

runs_confined() {
    ok agentguard "$@" -- sh -c "$probe_both"
    says 'hello from internet'
    omits 'hello from lanhost'
}

is_not_started() {
    exits 125 agentguard exec "$1" -- echo it ran
    says "${@:2}"
    omits 'it ran'
}

ok systemctl stop agentguard
create 101
start 101
inside 101 "$probe_both"
says 'hello from lanhost'

step "An unguarded container is refused and not changed"
is_not_started 101 'not guarded'
fetches 101 http://192.168.10.20/

step "A running container that was given the hookscript is confined first, if its policy is valid"
guard 101
policy <<<'alow = []'
is_not_started 101 'not confined' alow
policy <<<''
runs_confined exec 101

step "After a flush"
delete_rules
runs_confined exec 101

step "With a damaged or lost record"
echo '{' >/run/agentguard/101.json
delete_rules
runs_confined exec 101
rm /run/agentguard/101.json
delete_rules
runs_confined exec 101

step "With a hot-plugged NIC"
ok pct set 101 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.51/24
runs_confined exec 101
holds "the new NIC has its rules" status_says 101 '.kernel == "confined"'
ok pct set 101 --delete net1

step "A signal during the wait for the lock keeps the command from starting"
# With its rules up to date, exec waits for the lock only just before it starts the command.
ok agentguard exec 101 -- true
exec 9>>/run/agentguard/101.lock
flock 9
agentguard exec 101 -- echo it ran >/root/interrupted 2>&1 9>&- &
waiter=$!
waits_for_lock() { readlink "/proc/$waiter/fd/"* | grep -q 101.lock; }
eventually "exec waits for the lock" waits_for_lock
kill -INT $waiter
exec 9>&-
status=0
wait $waiter || status=$?
holds "it exits 125" test $status = 125
holds "it says why" grep -q 'interrupted before' /root/interrupted

step "If the rules cannot be loaded, nothing starts"
delete_rules
replace /usr/sbin/nft 'exit 1'
is_not_started 101 'not confined' 'cannot load'
restore /usr/sbin/nft

step "A privileged container is refused, because rules cannot confine it"
create 102 --unprivileged 0
start 102
guard 102
is_not_started 102 'not confined' privileged

step "run and create check the confinement after they start the container"
restart 101

# after_start SHELL-CODE: runs it in the chained hookscript, after agentguard has checked the start.
after_start() {
    printf '%s\n' '#!/bin/sh' "[ \$2 != post-start ] || $1" >/var/lib/vz/snippets/after.sh
    chmod +x /var/lib/vz/snippets/after.sh
    policy <<<$'[defaults]\nchain = "local:snippets/after.sh"'
}
after_start '{ nft flush ruleset && touch /root/flushed; }'
runs_confined run 101 --ip 192.168.10.60/24
holds "the copy's rules were deleted" test -e /root/flushed

ok systemctl start agentguard
authorize_admin
after_start "sed -i '1i mp0: /etc,mp=/mnt' /etc/pve/lxc/\$1.conf"
echo 'echo it ran; exit 1' >/root/setup
exits 2 "${create_sandbox[@]}" --setup /root/setup
says 'not confined'
omits 'it ran'
