#!/bin/bash
# Checks that an allowlist also covers the hosts that a model API is asked to contact, and that the
# built-in secrets allow only what agents need.
# shellcheck disable=SC2016 # the guest expands it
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

messages=https://api.anthropic.com/v1/messages
as_json=(--header 'Content-Type: application/json')

# names_server URL: sends a request that tells the API to use that MCP server.
names_server() { asks 101 "${as_json[@]}" --data "{\"mcp_servers\":[{\"type\":\"url\",\"url\":\"$1\"}]}" $messages; }

serve_apis
sandbox 101
cp /opt/tests/fixtures/0.2.0/secrets-usual.json /etc/pve/priv/agentguard-secrets.json

step "Without an allowlist, the API may be asked to contact any host"
ok agentguard set 101 --secrets anthropic,github
names_server https://www.example.com/collect
server_saw made-up-anthropic

step "Secrets stored by 0.2.0 get the current limits"
for request in 'GET api.anthropic.com/v1/files/file_1' 'GET api.github.com/repos/Team/app' 'GET api.github.com/repos/me/app/pulls/1'; do
    asks 101 --request "${request% *}" "https://${request#* }"
    server_saw made-up
done
for request in 'DELETE api.anthropic.com/v1/files/file_1' 'GET api.anthropic.com/v1/files' \
    'GET api.github.com/repos/team/app/hooks' 'GET api.github.com/repos/me/app/secret-scanning/alerts'; do
    asks 101 --request "${request% *}" "https://${request#* }"
    server_missed made-up
    if [[ $request = GET* ]]; then server_saw '^GET'; else says 'status 403'; fi
done

step "With an allowlist, the API may be asked to contact only the listed hosts"
ok agentguard set 101 --egress strict --domains www.example.org
names_server https://www.example.org/mcp
server_saw made-up-anthropic
names_server https://www.example.com/collect
says '"permission_error"' 'agentguard: the request tells the API to contact www.example.com' 'status 403'
server_missed .
log_shows 101 'POST api.anthropic.com/v1/messages  403  refused: .*www.example.com'

step "Compression bombs and many large requests do not crash the proxy"
proxy=$(proxy_pid 101)
in_guest 101 'head -c 1000000 /dev/zero | gzip >/tmp/member; for n in $(seq 300); do cat /tmp/member; done >/tmp/bomb; head -c 30000000 /dev/zero >/tmp/large'
asks 101 "${as_json[@]}" --max-time 60 --header 'Content-Encoding: gzip' --data-binary @/tmp/bomb $messages
says 'at most 32 MiB' 'status 413'
asks 101 "${as_json[@]}" --max-time 60 --http1.1 --parallel --parallel-immediate --request POST --upload-file /tmp/large "$messages?[1-10]"
says 'try again'
same "the proxy's process" "$(proxy_pid 101)" "$proxy"
names_server https://www.example.org/mcp
server_saw made-up-anthropic

step "A download that is interrupted because the proxy stops is an error"
ip netns exec internet socat TCP-LISTEN:8099,fork,reuseaddr SYSTEM:'echo HTTP/1.0 200 OK; echo; echo half; cat >/dev/null' >/dev/null 2>&1 &
ok ip netns exec internet nft 'add rule ip api in ip daddr 198.51.100.10 tcp dport 80 redirect to :8099'
for ending in "kill -KILL $proxy" 'systemctl stop agentguard-proxy@101'; do
    eventually "the proxy is up" status_says 101 '.proxy_down == null'
    : >/root/download
    agentguard exec 101 -- curl -sSN --http1.0 --max-time 30 http://www.example.org/ >/root/download 2>&1 &
    eventually "the download is under way" grep -q half /root/download
    ok sh -c "$ending"
    wait $! || true
    holds "curl saw a reset after: $ending" grep -q 'reset by peer' /root/download
    [[ $ending != kill* ]] || eventually "the proxy is down" status_says 101 '.proxy_down != null'
done
