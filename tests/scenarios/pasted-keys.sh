#!/bin/bash
# Checks that a key that is pasted into the policy file or a command line is never echoed or logged.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

anthropic=sk-ant-api03-madeUPmadeUPmadeUPmadeUP
gitea=3f786850e387550fdab836ed7e6dc881de23001b
any_key='madeUP|3f786850e387|hunter2'

create 101
ok agentguard enable 101
start 101
ok agentguard set 101 --egress allowlist --domains www.example.org
good=$(cat $policy_file)

step "In the policy file"
mistakes() { grep -c 'last good rules' /var/log/agentguard/101.events; }
has_more_mistakes() { [ "$(mistakes)" -gt "$1" ]; }
for line in "ANTHROPIC_API_KEY=$anthropic" "$gitea = 1" 'export PW=hunter2' "dns = [\"$anthropic\"]"; do
    before=$(mistakes) || true
    policy <<<"$good"$'\n'"$line"
    eventually "the service has reported it" has_more_mistakes "$before"
    holds "the history has no key" not grep -qiE "$any_key" $policy_history
    exits 1 agentguard check 101 --json
    omits "$any_key"
done
mailed 'last good rules'
stop 101
policy <<<"${good/www.example.org/$anthropic}"
refused 101 'looks like an API key' 'agentguard.toml:[0-9]'
omits "$any_key"
policy <<<"$good"
start 101

step "On the command line"
for key in $anthropic $gitea https://kim:hunter2@git.example.org; do
    for words in @ '101 @' '101 allow @' --@ 'status @' 'status 101 @' 'allow 101 @' 'allow 101 @.' \
        'allow 101 --inbound @' 'revoke 101 @' 'explain 101 @' 'set @ --keep 1' 'set profile.@ --keep 1' \
        'set 101 --egress @' 'set 101 --egress=@' 'set 101 --domains a.example,@' 'set 101 --secrets @' \
        'set 101 --profile @' 'set 101 --waive @' 'set 101 --chain @' 'set 101 --delete @' 'log 101 --since @' \
        'rollback 101 @' 'diff 101 @' 'cp @ 101:/tmp' 'cp 101:/tmp/x @:/tmp' 'exec 101 --env @ -- true' \
        'exec 101 --user @ -- true' 'exec 101 --workdir @ -- true' 'exec 101 -- API_KEY=@ true' \
        'run 101 --copy @ -- true' 'secret remove @' 'secret set anthropic @'; do
        # Without a provider's prefix, a token is a valid name for a domain or a profile.
        case "$key $words" in
        "$gitea allow 101 @"* | "$gitea revoke 101 @" | "$gitea explain 101 @" | "$gitea set profile."* | "$gitea "*--domains*) continue ;;
        esac
        # shellcheck disable=SC2086 # several words
        out=$(agentguard --json ${words//@/$key} 2>&1 </dev/null) && fail "this should have failed: $words"
        holds "\`$words\` does not repeat $key in: $out" not grep -qiE "$any_key" <<<"$out"
    done
done
exits 2 agentguard 101 allow $anthropic
omits "$any_key"
exits 2 agentguard snapshot 101 --description "key $anthropic"
says 'looks like an API key'

step "A key or a hash is accepted where one is expected"
ok agentguard exec 101 --env "API_KEY=$anthropic" -- sh -c "test \$API_KEY = $anthropic"
ok agentguard run 101 --env "API_KEY=$anthropic" --report /root/report -- sh -c "test \$API_KEY = $anthropic"
omits "$any_key"
ok agentguard snapshot 101 --description 'before 89e6c98d92887913cadf06b2adb97f26cde4849b'
exits 2 agentguard allow 101 192.168.10.300
says 192.168.10.300

step "No log, mail or file contains the key"
journalctl >/root/journal
holds "nothing has a key" not grep -rliE "$any_key" /root/journal /root/report /var/log/{agentguard,node,pve} \
    /var/lib/agentguard /etc/pve/
