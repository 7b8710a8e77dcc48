#!/bin/bash
# Checks secrets on ordinary servers: public reads, several keys for one host, private CAs, and
# subscription tokens.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

# refuses_value NAME VALUE
refuses_value() {
    # shellcheck disable=SC2016 # sh expands it
    exits 2 sh -c 'echo "$2" | agentguard secret set "$1"' - "$@"
    omits made-up
}

shared=https://shared.example.org
release=https://github.com/vendor/tool/releases/download/v1.0/tool.tar.gz
cd /root
serve_apis
sandbox 101
ok sh -c 'agentguard exec 101 -- sh -c "cat >>/etc/ssl/certs/ca-certificates.crt" </root/ca.crt'

step "A line of a .env file, or a subscription token, is not stored"
refuses_value openai OPENAI_API_KEY_2=made-up
says "variable's name"
refuses_value anthropic sk-ant-oat01-made-up
says 'subscription token' CLAUDE_CODE_OAUTH_TOKEN
holds "nothing was stored" test ! -e /etc/pve/priv/agentguard-secrets.json

step "Other reads are forwarded without credentials, but only where the policy allows the host"
set_secret github made-up-token --repo me/app --branches 'agent/*'
ok agentguard set 101 --secrets github
asks 101 --header 'Authorization: Bearer own' --header 'X-Other-Key: own' $release
says 'hello from the API'
server_missed '^(authorization|x-other-key)'
log_shows 101 'tool.tar.gz  200  .*without credentials'
asks 101 --data a=b $release
says 'status 403'
server_missed .
asks 101 https://github.com/me/other/private
says 'secret github does not apply.* 401' 'status 403'
ok agentguard set 101 --egress strict
asks 101 $release
says 'policy must also allow github.com' 'status 403'
server_missed .
ok agentguard allow 101 github.com
asks 101 $release
says 'hello from the API'

step "gh can follow pagination links, and can display a refusal"
asks 101 --dump-header - https://api.github.com/repos/me/app/issues
says '^link: <https://api.github.com/repos/me/app/issues\?page=2>'
asks 101 --data '{}' https://api.github.com/graphql
says '^\{"message":"agentguard: .*gh api repos/OWNER/NAME/pulls'

step "Two secrets for one host are both sent, unless they clash"
set_secret model made-up-model --host shared.example.org --header 'Authorization: Bearer {}' --method GET,POST
set_secret gateway made-up-gateway --host shared.example.org --header 'X-Gateway-Key: {}'
set_secret other made-up-other --host shared.example.org --basic agent
for target in 101 profile.both; do
    changes_nothing exits 2 agentguard set $target --secrets model,other
    says 'both set the authorization header'
done
ok sed -i 's/"github"\]/"model", "other"]/' "$policy_file"
attempt agentguard check 101
says 'so only model is sent'
ok bash -c "$(grep -o 'agentguard set 101 --secrets model$' <<<"$out")"
attempt agentguard check 101
omits 'both set'
ok agentguard set 101 --secrets model,gateway
exits 2 agentguard secret set gateway --host shared.example.org --basic agent
says 'for CT 101, the secrets gateway and model both set'
asks 101 "$shared/docs/50%25%20of%20C%23.txt"
server_saw '^GET /docs/50%25%20of%20C%23.txt '
server_saw '^authorization: Bearer made-up-model'
server_saw '^x-gateway-key: made-up-gateway'

step "A subscription token passes without a secret, and is refused with one"
subscribed=(--header 'Authorization: Bearer sk-ant-oat01-own' --json '{}' https://api.anthropic.com/v1/messages)
ok agentguard set 101 --secrets '' --domains api.anthropic.com
asks 101 "${subscribed[@]}"
server_saw sk-ant-oat01-own
set_secret anthropic made-up-key
ok agentguard set 101 --secrets anthropic
asks 101 "${subscribed[@]}"
says '"permission_error"' 'subscription token cannot be used' 'status 403'
server_missed .
for command in exec run; do
    exits 125 env CLAUDE_CODE_OAUTH_TOKEN=sk-ant-oat01-own agentguard $command 101 --env CLAUDE_CODE_OAUTH_TOKEN -- true
    says 'subscription token cannot be used'
    omits oat01
done

step "A self-signed certificate is trusted only after --ca names it"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=git.example.org -keyout api.key -out api.crt 2>/dev/null
front lanhost 3000
gitea=https://git.example.org:3000
set_secret gitea made-up-gitea --host git.example.org:3000 --address 192.168.10.20 --basic agent --path '/api/*'
ok agentguard set 101 --secrets gitea
asks 101 $gitea/api/v1/user
says 'does not trust.*--ca FILE' 'status 502'
changes_nothing exits 2 agentguard secret set gitea --ca api.key
says 'has no certificate'
cat api.key api.crt >both.pem
set_secret gitea made-up-gitea --ca both.pem
holds "the private key was not stored" not grep -q PRIVATE /etc/pve/priv/agentguard-secrets.json
set_secret gitea made-up-rotated
asks 101 $gitea/api/v1/user
server_saw "authorization: Basic $(printf agent:made-up-rotated | base64)"
asks 101 $gitea/explore
says 'status 403'
set_secret gitea made-up-gitea --ca ca.crt
asks 101 $gitea/api/v1/user
says 'does not trust'
server_missed .
