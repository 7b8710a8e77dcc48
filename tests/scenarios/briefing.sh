#!/bin/bash
# The briefing in a guest follows the policy, keeps the user's lines, and is not the agent's change.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

file_of() { echo "/proc/$(init_of "$1")/root/etc/agentguard.md"; }
briefing_has() { grep -qxF -- "$2" "$(file_of "$1")"; }
briefing_gets() { eventually "the briefing of CT $1 has the line '$2'" briefing_has "$@"; }

step "A sandbox of an earlier release, to which the user has added a line"
policy <<<$'[defaults]\negress = "allowlist"\ndomains = ["www.example.org"]'
sandbox 101
ok agentguard allow 101 192.168.10.20:80
ok agentguard internal briefing 101
holds "a guest without a briefing gets none" test ! -e "$(file_of 101)"
cat >/root/released <<'END'
# This sandbox's network

A firewall outside this container limits what you can reach. When the container was made, that was:

- old.example.org

Other names do not resolve, and other connections fail. Neither sudo nor a retry changes that.
If your task needs another host, do not look for a way around. Tell the user its name and why you need it.
They can allow it on the Proxmox node with `agentguard allow CONTAINER NAME`.
Use tabs.
END
ok agentguard cp /root/released 101:/etc/agentguard.md
in_guest 101 'chown 1000:1000 /etc/agentguard.md; chmod 664 /etc/agentguard.md'
new_base 101

step "A policy change updates the briefing"
ok agentguard allow 101 one.example.net
briefing_gets 101 '- one.example.net'
holds "the old list is gone" not briefing_has 101 '- old.example.org'
holds "the user's line is kept" briefing_has 101 'Use tabs.'
same "the owner and mode" "$(stat -c '%u %a' "$(file_of 101)")" '101000 664'
ok agentguard diff 101
omits 'agentguard\.md'
ok agentguard diff 101 --all
says 'changed +/etc/agentguard\.md'

step "A start updates the briefing"
stop 101
ok agentguard allow 101 two.example.net
start 101
briefing_gets 101 '- two.example.net'

step "A run's command reads its own policy, and a change during the run is not reported"
agentguard run 101 --allow run.example.net -- sh -c 'cat /etc/agentguard.md
    until grep -q three /etc/agentguard.md; do sleep 0.1; done' </dev/null >/root/run.log 2>&1 &
run=$!
eventually "the command has read the briefing" grep -qx 'Use tabs.' /root/run.log
ok agentguard allow 101 three.example.net
eventually "the copy's briefing has followed" test ! -e /proc/$run
holds "the run succeeds" wait $run
ok cat /root/run.log
says '^- run.example.net' '^- two.example.net'
omits 'changed +/etc/agentguard\.md'

step "The agent's own edit is reported"
in_guest 101 'sed -i "s/do not look/look/" /etc/agentguard.md'
ok agentguard diff 101
says 'changed +/etc/agentguard\.md'

step "A symbolic link is not followed"
in_guest 101 'echo mine >/root/notes; ln -sf /root/notes /etc/agentguard.md'
ok agentguard internal briefing 101
in_guest 101 'test -L /etc/agentguard.md; cat /root/notes'
same "the link's target" "$out" mine
