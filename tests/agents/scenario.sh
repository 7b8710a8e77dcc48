# shellcheck shell=bash disable=SC2016,SC2154 # the guest expands its own code; checks.sh has $out
# Takes the real agents in $AGENTS from `secret set` to a commit, on a real Debian guest. tests/agents/run runs this.
# shellcheck source=../scenarios/lib/all.sh
. /opt/tests/scenarios/lib/all.sh
# shellcheck source=../scenarios/lib/laptop.sh
. /opt/tests/scenarios/lib/laptop.sh
# shellcheck source=lib/internet.sh
. "$(dirname "$0")/lib/internet.sh"
# shellcheck source=lib/terminal.sh
. "$(dirname "$0")/lib/terminal.sh"
# shellcheck source=lib/sandbox.sh
. "$(dirname "$0")/lib/sandbox.sh"

IFS=, read -ra agents <<<"${AGENTS:?}"
make_repository /root/app

step "The commands secret set, create and run produce a commit"
same "the apt mirror's SRV record" "$(dig +short SRV _http._tcp.deb.example.org)" '0 0 80 debian.example.net.'
create_sandbox box "${agents[@]}"
omits 'github|nodejs\.org'
for agent in "${agents[@]}"; do
    commits box "$agent"
    billed_to "${api_keys[${secret_of[$agent]}]}" "${host_of[$agent]}"
    holds "$agent read its instructions" grep -q /etc/agentguard.md "/var/log/node/${host_of[$agent]}.json"
done

step "The base holds no caches and no unused builds"
ok agentguard exec box --user root -- find / -xdev '(' -name '*-linux-*-musl' -path '*/node_modules/*' ! -path '*/vendor/*' \
    -o -name _cacache -o -name '*.deb' -o -name '*.whl' -path '/tmp/*' -o -path '*/.cache/pip' -o -name node-gyp -path '*/.cache/*' ')' -print -prune
same "leftovers" "$out" ''

step "Each agent opens at a prompt, and answers"
ok agentguard cp /root/app box:/srv/
for agent in "${agents[@]}"; do
    for directory in /home/agent /srv/app; do
        converses box "$agent" $directory
        billed_to "${api_keys[${secret_of[$agent]}]}" "${host_of[$agent]}"
    done
done
ok agentguard exec box -- du --summarize --block-size 1M /home/agent
holds "no agent copied itself into the home directory" test "${out%%[!0-9]*}" -lt 50
nothing_denied box

step "The agent's user can install packages"
ok agentguard exec box -- sh -c 'sudo apt-get update -qq && sudo apt-get install -qq hello && hello'
says 'Hello, world'
ok agentguard exec box -- sh -c 'mkdir project && cd project && npm install is-odd && node --print "require(\"is-odd\")(3)"'
says '^true$'
ok agentguard exec box -- sh -c 'pip install --ignore-installed six && python3 -c "import six; print(six.__file__)"'
says '^/home/agent/.local/.*/six.py$'
ok agentguard exec box -- sh -c 'python3 -m venv env && env/bin/pip install six && env/bin/python -c "import six; print(six.__file__)"'
says '^/home/agent/env/.*/six.py$'
nothing_denied box

if [[ ,$AGENTS, == *,codex,* ]]; then
    step "A user can sign in to ChatGPT inside the sandbox, and is then not billed to the node's key"
    ok agentguard exec box -- codex login --device-auth
    : >"$models_log"
    ok agentguard exec box --workdir /srv/app -- codex exec 'SHOUT[[good evening]]'
    holds "codex answers" grep -q 'GOOD EVENING' <<<"$out"
    same "requests to the API" "$(grep api.openai.com "$models_log")" ''
    same "requests for the account's connectors" "$(grep /mcp "$models_log")" ''
    billed_to 'eyJ.*made-up' chatgpt.com
    nothing_denied box
fi

[[ ,$AGENTS, == *,claude,* ]] || exit 0

step "A task goes in from a laptop's repository, and its conversation can be continued"
set_up_laptop
git=("${laptop[@]}" git -C /root/app)
ok "${git[@]}" agentguard run box --name task -- claude -p 'RUN[[echo first-task >file && git add file && git commit -qm work]]'
same "the branch" "$(git -C /root/app log --format='%ae %s' HEAD..agent/task)" 'pat@example.org work'
ok "${git[@]}" agentguard run box --name task -- claude --continue -p 'SHOUT[[again]]'
holds "the model got the earlier conversation" grep -q first-task /var/log/node/api.anthropic.com.json
billed_to "${api_keys[anthropic]}" api.anthropic.com

login_token='sk-ant-oat01-made-up-[0-9_]+'
export CLAUDE_CODE_OAUTH_TOKEN=$subscription_token

step "A subscription token is not billed to the node's key"
exits 125 agentguard run box --env CLAUDE_CODE_OAUTH_TOKEN -- claude -p 'SHOUT[[hello]]'
says 'subscription token'

step "A run can use a subscription token under strict"
ok agentguard set box --secrets '' --egress strict
commits box claude --env CLAUDE_CODE_OAUTH_TOKEN
billed_to "$subscription_token" api.anthropic.com

step "A user can sign in inside the sandbox"
sign_in_to_claude box
converses box claude /srv/app
billed_to "$login_token" api.anthropic.com
nothing_denied box

step "A copy does not have the login, and the sandbox can still refresh it"
ok agentguard exec box -- sed -i 's/"expiresAt":[0-9]*/"expiresAt":1/' .claude/.credentials.json
ok agentguard snapshot box --base --yes
fails agentguard run box -- claude -p 'SHOUT[[hello]]'
says 'copy is not signed in' 'Not logged in'
[[ ,$AGENTS, != *,codex,* ]] || says 'codex/auth.json'
same "the copy's requests" "$(grep -E 'oauth/token|/v1/messages' "$models_log")" ''
ok agentguard exec box -- claude -p 'SHOUT[[hello]]'
same "the answer" "$out" HELLO
holds "the token was refreshed" grep -q '^200 POST platform.claude.com/v1/oauth/token' "$models_log"
billed_to "$login_token" api.anthropic.com

step "A signed-in sandbox is not billed to the node's key"
ok agentguard set box --secrets anthropic
fails agentguard exec box -- claude -p 'SHOUT[[hello]]'
says 'subscription token'
fails ip netns exec admin ssh "agent@$(agentguard status box --json | jq -r '.containers[0].addresses[0]')" "claude -p 'SHOUT[[hello]]'"
says 'subscription token'
same "requests for the model" "$(grep /v1/messages "$models_log")" ''
