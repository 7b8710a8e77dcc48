#!/bin/bash
# Checks that a foreground or detached run has a name, a record and saved output.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/runs.sh
. "$(dirname "$0")/lib/runs.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

serve_apis
sandbox 101
set_secret anthropic made-up
ok agentguard set 101 --egress strict --secrets anthropic
ok agentguard set defaults --lockout warn
cd /root

step "A detached run survives a logout, a restart of the service and an upgrade"
ok ip netns exec admin ssh root@192.168.10.5 "KEY=made-up-value agentguard run 101 --detach --name night --env KEY --out /srv/work:result --" \
    "sh -c 'mkdir -p /srv/work; echo \$KEY >/srv/work/file; echo out; echo err >&2; until [ -e /go ]; do sleep 0.1; done; echo last; exit 7'"
says '^run 1 \(night\) has started in CT 100'
eventually "the login has ended" not pgrep --full '^sshd.*: root'
ok systemctl restart agentguard
apt_get install --reinstall /root/agentguard.deb
exits 125 agentguard run 101 --detach --name night -- true
says 'still active'
ok agentguard runs list 101
says '^1 +night +101 +running'
agentguard runs logs night --follow >followed 2>/dev/null &
ok lxc-attach --name 100 -- /bin/touch /go
holds "logs --follow ends with the run" wait $!
same "its standard output" "$(paste -sd' ' followed)" 'out last'
same "the result" "$(cat result/file)" made-up-value
ok agentguard runs show 1 --json
json '.state == "finished" and .status == 7 and .ended >= .started and .report.copied_out[0].entries == 2'
log_shows 101 'run 1 \(night\) started in CT 100: sh -c'
log_shows 101 'run 1 \(night\) ended with status 7'
holds "the variable's value is not stored" not grep -rq made-up-value /var/lib/agentguard /var/log/agentguard
same "what others may read" "$(find /var/lib/agentguard/runs -maxdepth 1 -type d -perm /077)" ''

step "runs stop delivers the work"
begin --name stopped --out /srv/work:/root/stopped
ok agentguard runs stop stopped
ended 143
same "the work" "$(cat stopped/file)" hours
one_line 'no record of a run .nonesuch' agentguard runs show nonesuch

step "A denied name is shown immediately, with a command that allows it for the running copy"
begin --allow api.example.org
fetches 100 http://api.example.org/
is_denied 100 www.example.org
eventually "the run says so" grep -q 'denied www.example.org' said
ok sh -c "$(grep -oP 'to allow it for this run: \K.*' said)"
fetches 100 http://www.example.org/
finish 0
is_denied 101 api.example.org
is_denied 101 www.example.org

step "The report lists the user's files first, and the record has the transcript and the token counts"
git init --quiet app
echo old >app/file
ok agentguard run 101 --name report --copy app:/tmp/app -- sh -c 'echo new >file; touch ~/.state /opt
    mkdir -p ~/.claude/projects/app .git/logs; echo talk >~/.claude/projects/app/session.jsonl
    printf "0 1234567890abcdef A <a@example.org> $(date +%s) +0000\tcommit: Fix the tests\n" >.git/logs/HEAD; echo ref >>.git/HEAD
    curl -sS --data "{\"usage\":{\"input_tokens\":12,\"output_tokens\":5}}" -o /dev/null https://api.anthropic.com/v1/messages?echo'
same "its first headings" "$(grep '^  [A-Z]' <<<"$out" | head -n 2 | paste -s)" $'  Your files\t  Commits in /tmp/app'
says 'changed +/tmp/app/file' '1234567890ab +Fix the tests' 'discarded.*--out /tmp/app:DIR' 'tokens: 12 in \(0 cached\), 5 out'
omits '\.state'
ok agentguard runs show report --json
same "the transcript" "$(cat "$(jq -r .report.transcript <<<"$out")/.claude/projects/app/session.jsonl")" talk

step "The output at a terminal is recorded too, and is shown with its control characters escaped"
ok script --quiet --return --command 'agentguard run 101 --name terminal -- printf "a\033[2Jb\n"' /dev/null
ok script --quiet --return --command 'agentguard runs logs terminal' /dev/null
says 'a\\u\{1b\}\[2Jb'

step "A failed write is an error"
exits 125 sh -c 'agentguard run 101 --name full -- echo answer >/dev/full'
says "cannot write the command's output"
ok agentguard runs logs full
says '^answer$'
exits 125 sh -c 'agentguard exec 101 -- echo answer >/dev/full'
in_guest 101 'seq 100000 >/root/long'
for arguments in 'diff 101 --json' 'diff 101 --patch /root' 'status --json' 'cp 101:/root -'; do
    exits 2 sh -c "agentguard $arguments >/dev/full"
    says 'cannot write to standard output'
done
ok bash -o pipefail -c 'perl -MFcntl -e "fcntl(STDOUT, F_SETFL, O_NONBLOCK); exec @ARGV" agentguard exec 101 -- cat /root/long | (sleep 1; wc -l)'
says '^100000$'

step "A pager does not block a start"
stop 101
for arguments in 'diff 101 --patch /root' 'cp 101:/root -'; do
    rm -f paging
    sh -c "agentguard $arguments" | { head -c 1 >paging && sleep 15; } &
    eventually "the pager has its first byte" test -s paging
    holds "the config lock is free" flock --nonblock /run/lock/lxc/pve-config-101.lock true
done

step "No process survives the --for limit, and the result is consistent"
exits 143 agentguard run 101 --for 1s --keep --out /srv:late -- sh -c 'mkdir -p /srv
    setsid sh -c "trap \"\" TERM; while :; do echo x >>/srv/file; done" & sleep 100'
omits 'changed while'
await_boot 100
in_guest 100 'sleep 0.5; wc -c </srv/file'
same "the file's size in the running copy" "$out" "$(wc -c <late/file)"

step "Kept copies are listed and limited, and old records are deleted"
for number in {101..109}; do
    mkdir "/var/lib/agentguard/runs/$number"
    jq ".number = $number" "$(grep -l '"kept":"requested"' /var/lib/agentguard/runs/?/run.json)" >"/var/lib/agentguard/runs/$number/run.json"
    touch "/var/lib/agentguard/runs/open/$number"
done
ok agentguard runs list
says '100 kept'
exits 125 agentguard run 101 --keep -- true
says 'limit of 10 kept copies'
sed -i -E 's/"ended":[0-9]+/"ended":1/' /var/lib/agentguard/runs/1/run.json
ok agentguard run 101 -- true
holds "the old record is gone" test ! -e /var/lib/agentguard/runs/1
