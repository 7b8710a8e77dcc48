#!/bin/bash
# Tests a typical workflow with a scripted agent: `create --agent`, `run` and `diff`.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

authorize_admin
dns-record api.anthropic.com 203.0.113.11
cd /root
mkdir app
echo failing >app/tests
add_scripted_template
new=(agentguard create --disk 0 "${verify_targets[@]}" --template local:vztmpl/scripted.tar.zst --hostname claude)

step "A failed setup leaves nothing behind"
mkdir -p /etc/pve/firewall
take_stock
echo 'echo oh no; exit 9' >setup
one_line 'status 9: oh no.*destroyed again' "${new[@]}" --agent claude --setup setup
echo 'sleep 1000' >waits
env --default-signal "${new[@]}" --setup waits >said 2>&1 &
eventually "it has its open policy" grep -qs learn $policy_file
kill -INT $!
holds "Ctrl-C ends it" eval '! wait $!'
holds "it is undone" grep -q 'destroyed again' said
changes_nothing one_line 'no profile .nonesuch' "${new[@]}" --profile nonesuch
changes_nothing one_line 'cannot read nonesuch' "${new[@]}" --setup nonesuch
changes_nothing ok "${new[@]}" --agent claude --setup setup --dry-run
nothing_is_left

step "create installs the agent, and allows the names that the installation needed"
printf '\xef\xbb\xbf#!/bin/bash\r\ncurl -sS http://www.example.com/ >/root/from-setup\r\nsleep 2 | socat - TCP:www.example.com:7\r\n' >setup
ok "${new[@]}" --agent claude --setup setup
says 'used these names: api.example.org, cdn.example.net, www.example.com, www.example.com:7;' 'ssh agent@' 'passed'
same "its snapshots" "$(snapshots_of 100)" agentguard-base
ok agentguard status claude --json
json '.containers[0] | .profile == "claude" and .egress == "strict"'
ok agentguard exec claude -- sh -c 'apt-get update; cat /etc/agentguard.md ~/.claude/settings.json /etc/codex/requirements.toml'
says '"disableClaudeAiConnectors": true' '^allowed_web_search_modes = ."cached".$'
says bypassPermissions 'hello from internet' '^- api.anthropic.com' '^- cdn.example.net' 'agentguard allow'
ok agentguard diff claude --json
json 'all(.files[]; .path | test("claude|setup|agentguard") | not)'
take_stock

step "run"
export ANTHROPIC_API_KEY=made-up
exits 3 agentguard run claude --copy ./app:/srv/app --out /srv/app:./result --env ANTHROPIC_API_KEY --report report.json \
    -- claude -p 'fix the tests'
says 'hello from internet' 'name: 6' 'LAN: 7' 'status 3' 'added +/home/agent/.bashrc' 'changed +/srv/app/tests' 'Names: api.anthropic.com'
same "the result" "$(cat result/tests)" $'failing\nfixed by agent: fix the tests'
ok cat report.json
json '.status == 3 and .kept == null and .errors == [] and .names == ["api.anthropic.com"] and .bytes.sent > 0 and .bytes.received > 0'
json '[.changes.files[].path] == ["/home/agent/.bashrc", "/srv/app/tests"]'
json '[.denied[].target] | index("www.example.org") and any(startswith("192.168.10.20:80"))'
ok sh -c 'echo piped | agentguard run claude -- cat 2>/dev/null'
same "standard output" "$out" piped
nothing_is_left

step "run checks its preconditions before it changes anything"
changes_nothing exits 125 agentguard run claude --out /srv/app:./result -- true
says 'result exists'
changes_nothing exits 125 agentguard run claude --copy ./nonesuch:/srv/app --report report.json -- true
ok cat report.json
json '.status == null and (.errors[0] | test("nonesuch"))'
changes_nothing exits 125 agentguard run claude --copy ./app -- true
changes_nothing exits 125 agentguard run claude --report /nonesuch/report -- true
changes_nothing exits 125 agentguard run claude --for 5 -- true

step "--for ends the run, and its output is still copied out"
echo 'trap "sleep 1; echo half >/srv/work; exit" TERM; while :; do sleep 0.1; done' >app/child
exits 143 agentguard run claude --for 2s --copy app:/srv --out /srv/work:partial -- bash -c 'trap exit TERM; sh child; true'
says 'ran out of time'
same "the work of its child, in a directory that was root's" "$(cat partial)" half

step "The output is also copied out of a copy that has powered off"
exits 137 agentguard run claude --user root --out /root/work:last -- sh -c 'echo all >/root/work; poweroff; sleep 100'
same "the work" "$(cat last)" all
nothing_is_left

step "The copy is kept if copying out fails, or with --keep"
exits 125 agentguard run claude --out /nonesuch:lost -- sh -c 'echo work >~/work'
says 'CT 101 is kept.*agentguard destroy 101'
holds "it is stopped" is_down 101
ok agentguard cp 101:/home/agent/work saved
ok agentguard run claude --keep -- touch /home/agent/kept
ok agentguard diff 102
says 'added +/home/agent/kept'
ok agentguard internal reap
holds "it takes snapshots again" grep -qE 'agentguard-[0-9]' <<<"$(snapshots_of 102)"
holds "it runs" test -n "$(init_of 102)"
ok agentguard destroy 101 --yes
ok agentguard destroy 102 --yes
nothing_is_left
