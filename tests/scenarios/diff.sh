#!/bin/bash
# Checks that `diff` finds every change, and lists the important ones first.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

sandbox 101
for seed in 1 2 3; do finds_random_changes 101 $seed; done

step "Important changes are listed first"
in_guest 101 'mkdir -p /var/lib/dpkg/info /srv/app/.git/hooks /etc/cron.d; echo one >/srv/app/main; echo one >/etc/motd
    printf "Package: old\nVersion: 1\n\nPackage: newer\nVersion: 1\n" >/var/lib/dpkg/status; truncate -s 1000G /srv/sparse'
new_base 101
take_stock
ok agentguard diff 101 --path /srv
says 'nothing has changed'
in_guest 101 'printf "Package: tool\nVersion: 3\n\nPackage: newer\nVersion: 2\n" >/var/lib/dpkg/status
    echo /usr/bin/tool >/var/lib/dpkg/info/tool.list; touch /usr/bin/tool /etc/cron.d/job /srv/app/.git/hooks/pre-push /var/log/noise
    echo key >>/root/.ssh/authorized_keys; cp /usr/bin/dash /tmp/shell; chmod u+s /tmp/shell; echo two >/srv/app/main
    mkdir -p /opt/new/lib; touch /opt/new/lib/{a,b} "$(printf "/opt/\033[2J\nname")" /srv/sparse; printf "t\033[2Jwo\n" >/etc/motd'
ok agentguard diff ct101
same "its headings" "$(grep '^[A-Z]' <<<"$out" | sed '1d; $d' | paste -sd'|')" \
    'Packages|Startup and access|Git repository /srv/app|Other files'
says 'added +tool 3' 'changed +newer 1 to 2' 'removed +old' '/tmp/shell +\(setuid' '/opt/ +\(with 5 items' 'without --all: 3 changes in packages'
omits $'noise|/usr/bin/tool|sparse|\033'
ok agentguard diff 101 --json
json '[.files[] | select(.area == "startup") | .path] == ["/etc/cron.d/job", "/root/.ssh/authorized_keys", "/srv/app/.git/hooks/pre-push", "/tmp/shell"]'
ok agentguard diff 101 --all
says /var/log/noise /usr/bin/tool /opt/new/lib/a

in_guest 101 'mkdir -p /usr/lib/node_modules/agent; touch /usr/lib/node_modules/agent/edited; echo "{\"numStartups\": 1}" >/root/.claude.json'
ok agentguard diff 101
says /usr/lib/node_modules
omits claude.json
in_guest 101 'echo "{\"mcpServers\": {\"a\": {}}}" >/root/.claude.json'
ok agentguard diff 101 --json
json 'any(.files[]; .path == "/root/.claude.json" and .area == "startup")'

step "--patch shows the text, without terminal control sequences"
ok agentguard diff 101 --patch /srv/app/main
says '^--- a/srv/app/main' '^-one' '^\+two'
ok agentguard diff 101 --patch /etc/motd
says 'u\{1b\}'
omits $'\033'
ok agentguard diff 101 --patch /tmp/shell
says binary
one_line 'exists in neither' agentguard diff 101 --patch /nonesuch
ok agentguard diff 101 --all --path /bin
says /bin/tool
in_guest 101 'mkdir /long; cd /long; seq 500000 >0; for n in $(seq 12); do ln 0 $n; done'
exits 2 agentguard diff 101 --patch /long --json
says 'longer than 32 MiB'
in_guest 101 'rm -r /long'

step "A mount in the guest hides no changes, and a tree that is too deep is reported"
in_guest 101 'mount -t tmpfs none /etc/cron.d; cd /opt; for n in $(seq 300); do mkdir d; cd d; done'
ok agentguard diff 101
says /etc/cron.d/job 'UNREAD'
nothing_is_left

step "diff works between two snapshots, and on a quarantined or stopped container"
ok pct snapshot 101 later
in_guest 101 'touch /opt/last'
ok agentguard diff 101 base later
says /tmp/shell
omits /opt/last
ok agentguard quarantine 101
ok agentguard diff 101 later
says /opt/last
omits /tmp/shell
ok agentguard release 101
stop 101
ok agentguard diff 101 later
says /opt/last
one_line 'no snapshot .nonesuch' agentguard diff 101 nonesuch
ok pct delsnapshot 101 agentguard-base
one_line 'agentguard snapshot 101 --base' agentguard diff 101
