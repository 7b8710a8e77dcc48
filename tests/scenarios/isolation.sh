#!/bin/bash
# Checks that containers with insufficient isolation are refused.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

step "A privileged container is refused, and nothing changes"
create 101 --unprivileged 0
start 101
stop 101
guard 101
before=$(node_state)
refused 101 'refusing to start CT 101' unprivileged 'pct restore.*--unprivileged 1'
same "the node" "$(node_state)" "$before"
logged unprivileged
exits 1 agentguard check 101 --json
json '.vmid == 101 and .verdict == "refuse" and any(.findings[]; .id == "privileged" and .severity == "refuse")'

step "The container is also refused on a start that skips the hookscript"
fails lxc-start --name 101
eventually "CT 101 is down" is_down 101

step "A refusal lists every reason"
mkdir /srv/shared
create 102 --mp0 /srv/shared,mp=/shared --features mknod=1
echo 'lxc.cap.drop:' >>/etc/pve/lxc/102.conf
guard 102
refused 102 mp0 mknod lxc.cap.drop waive snapshot

step "A waiver covers exactly its line"
ok pct set 102 --features nesting=1,keyctl=1
grep -v '^lxc.cap.drop' /etc/pve/lxc/102.conf >/tmp/102.conf
cat /tmp/102.conf >/etc/pve/lxc/102.conf
policy <<'TOML'
[container.102]
waive = ["mp0: /srv/shared,mp=/shared"]
snapshots = "off"
TOML
before=$(node_state)
ok agentguard check 102 --json
json '.verdict == "start"'
same "the node after a check" "$(node_state)" "$before"
start 102
stop 102
ok pct set 102 --mp0 /srv,mp=/shared
refused 102 mp0

step "An id map that includes the node's root user cannot be waived"
create 103
guard 103
printf 'lxc.idmap: %s 0 0 65536\n' u g >>/etc/pve/lxc/103.conf
policy <<'TOML'
[container.103]
waive = ["lxc.idmap: u 0 0 65536", "lxc.idmap: g 0 0 65536"]
TOML
refused 103 lxc.idmap

step "A tmpfs and a sysctl of the container's network namespace need no waiver"
create 104
guard 104
cat >>/etc/pve/lxc/104.conf <<'CONFIG'
lxc.mount.entry: tmpfs scratch tmpfs size=8M,create=dir 0 0
lxc.sysctl.net.ipv4.ip_default_ttl: 33
CONFIG
start 104
ok pct exec 104 -- cat /proc/mounts /proc/sys/net/ipv4/ip_default_ttl
says '/scratch tmpfs' '^33$'
same "the node's own TTL" "$(sysctl --values net.ipv4.ip_default_ttl)" 64

step "A line appended to the base snapshot's section is reported, and a rollback is refused before it destroys anything"
ok pct exec 104 -- touch /root/work
echo 'lxc.cap.drop:' >>/etc/pve/lxc/104.conf
ok agentguard check 104
says 'lxc.cap.drop.* is in the snapshot agentguard-base'
exits 1 agentguard rollback 104 --yes
says 'was not rolled back' 'lxc.cap.drop'
ok pct exec 104 -- test -e /root/work

step "If the start after a rollback is still refused, the rollback reports the reason"
ok agentguard set 104 --waive lxc.cap.drop:
printf '#!/bin/sh\nexit 1\n' | install /dev/stdin /var/lib/vz/snippets/fails
ok agentguard set 104 --chain local:snippets/fails
exits 2 agentguard rollback 104 --yes
says 'refused the start: the chained hookscript local:snippets/fails failed'
