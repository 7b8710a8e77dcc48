#!/bin/bash
# Containers that must not start.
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

step "It is refused on a start that skips the hookscript too"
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

step "An id map that reaches the node's root cannot be waived"
create 103
guard 103
printf 'lxc.idmap: %s 0 0 65536\n' u g >>/etc/pve/lxc/103.conf
policy <<'TOML'
[container.103]
waive = ["lxc.idmap: u 0 0 65536", "lxc.idmap: g 0 0 65536"]
TOML
refused 103 lxc.idmap
