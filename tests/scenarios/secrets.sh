#!/bin/bash
# Checks that a container can use a key without being able to read it.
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
# The mock API chooses its reply by what follows that path.
mock_paths=(--path '/v1/messages*')
serve_apis
sandbox 101
in_guest 101 'mkdir -p /etc/systemd; echo OWN=1 >/etc/environment'
ok sh -c 'agentguard exec 101 -- sh -c "cat >>/etc/ssl/certs/ca-certificates.crt" </root/ca.crt'
new_base 101

step "The value never comes from an argument"
changes_nothing exits 2 agentguard secret set anthropic made-up-in-argument
omits made-up
exits 2 agentguard secret set anthropic
says 'value is empty'
exits 2 agentguard secret set own --host api.example.org --address made-up-in-option
omits made-up
exits 2 agentguard secret set own
says 'needs all of its options'
exits 2 agentguard set defaults --secrets anthropic

step "Without a secret, the guest's own key is sent"
ok agentguard set 101 --egress allowlist --domains api.anthropic.com,shared.example.org --secrets anthropic
says 'not set' 'agentguard secret set anthropic'
asks 101 --header 'x-api-key: own-key' $messages
server_saw 'x-api-key: own-key'
reaches 101 internet "$api_address:443"

step "With a secret, the proxy sets the header, and removes the guest's own"
set_secret anthropic made-up-first "${mock_paths[@]}"
for version in 1.1 2; do
    asks 101 "--http$version" --header 'x-api-key: own-key' --header 'Authorization: Bearer own-key' --cookie own-key=1 \
        --header 'X-Echo: agentguard-placeholder' --data '"agentguard-placeholder"' "$messages/echo?beta=in-query"
    says "^.agentguard-placeholder. status 200 over $version"
    server_saw '^x-api-key: made-up-first$'
    server_saw '^x-echo: agentguard-placeholder$'
    server_missed own-key
done
log_shows 101 'request +POST api.anthropic.com/v1/messages/echo  200  sent 24 B, received 24 B'
ok agentguard log 101 --json
omits in-query

step "The placeholder and the CA certificate are available to exec, SSH and services"
in_guest 101 'env; cat /etc/systemd/system.conf.d/agentguard.conf'
says '^ANTHROPIC_API_KEY=agentguard-placeholder' '^OWN=1' '^NODE_EXTRA_CA_CERTS=' '^DefaultEnvironment=ANTHROPIC_API_KEY'
ok openssl x509 -noout -text -in "/proc/$(init_of 101)/root/usr/local/share/ca-certificates/agentguard.crt"
says 'Name Constraints: critical' 'DNS:api.anthropic.com'
certificate=$(cat "/proc/$(init_of 101)/root/usr/local/share/ca-certificates/agentguard.crt")
ok agentguard allow 101 api.example.org
in_guest 101 'cat /usr/local/share/ca-certificates/agentguard.crt'
same "its certificate, after a change that concerns no secret" "$out" "$certificate"
asks 101 --verbose https://shared.example.org/
says 'issuer: CN=mock'
server_missed made-up

step "A secret applies only to its host and paths"
for path in /v1/oauth/token /v1/messages/../oauth/token '/v1/messages?key=own'; do
    asks 101 --path-as-is --request POST "https://api.anthropic.com$path"
    says '"agentguard: ' 'status 403'
    server_missed .
done
asks 101 --header 'Host: shared.example.org' $messages
says 'status 421'
server_missed .
asks 101 --header 'x-api-key: own-key' https://API.Anthropic.COM/v1/messages
server_missed own-key
asks 101 $messages/redirect
says 'status 302'
server_missed followed

step "The proxy cannot be bypassed"
asks 101 http://api.anthropic.com/
says 'only over HTTPS'
avoid_proxy 101
resolves 101 shared.example.org "$api_address"
cannot_reach 101 internet "$api_address:443"
stop_avoiding 101

step "Streams, gzip, trailers and WebSockets pass through unchanged"
# An allowlist would require JSON in the body and in the WebSocket.
ok agentguard set 101 --egress learn
agentguard exec 101 -- curl -sSN $messages/events >/root/events &
eventually "the first event arrives before the second is sent" grep -qs first /root/events
touch /tmp/second-event
holds "the stream ends" wait $!
in_guest 101 "head -c 3000000 /dev/urandom | gzip >/tmp/sent
    curl -sS --header 'Content-Encoding: gzip' --data-binary @/tmp/sent $messages/echo | cmp - /tmp/sent"
asks 101 --header 'TE: trailers' --dump-header - $messages
says 'grpc-status: 0'
in_guest 101 '{ printf "GET /v1/messages HTTP/1.1\r\nHost: api.anthropic.com\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"; sleep 1; echo frame; sleep 1; } |
    socat - OPENSSL:api.anthropic.com:443,cafile=$SSL_CERT_FILE'
says ' 101 ' 'echo frame'
log_shows 101 '101  sent 6 B, received 11 B'
ok agentguard set 101 --egress allowlist

step "A rotation or removal applies from the next request, even on an open connection"
mkfifo /root/requests
agentguard exec 101 -- sh -c 'socat - OPENSSL:api.anthropic.com:443,cafile=$SSL_CERT_FILE' </root/requests >/root/replies &
exec 5>/root/requests
request() { printf 'GET /v1/messages HTTP/1.1\r\nHost: api.anthropic.com\r\n\r\n' >&5; }
request
eventually "it is answered" grep -q hello /root/replies
set_secret anthropic made-up-second
request
eventually "the new value is sent" grep -q made-up-second "$api_log"
exec 5>&-
ok agentguard secret remove anthropic --yes
says "agentguard set 101 --secrets ''"
asks 101 $messages
server_missed made-up
in_guest 101 'cat /etc/environment'
same "its environment" "$out" OWN=1
set_secret anthropic made-up-third "${mock_paths[@]}"

step "Nothing is sent to a server that the node does not trust"
dns-record api.openai.com 198.51.100.11
set_secret openai made-up-openai
ok agentguard set 101 --secrets openai
says 'no longer has these secrets: anthropic'
ok bash -c "$(grep -o 'agentguard set 101 --secrets anthropic,openai' <<<"$out")"
asks 101 https://api.openai.com/v1/models
says 'does not trust' 'status 502'
exits 1 agentguard verify 101 "${verify_targets[@]/www.example.org/api.openai.com}"
says 'cannot use its secret for api.openai.com:443' 'secret set openai --ca FILE' 'update-ca-certificates'
omits 'does not reach the internet'

step "Secrets work in each mode, after a rollback, and in a run"
ok agentguard set 101 --egress none
says 'cannot use its secrets' 'agentguard set 101 --egress strict'
ok agentguard set 101 --egress internet
asks 101 $messages
server_saw made-up-third
fetches 101 https://www.example.com/
verify 0 101
ok agentguard set 101 --egress strict
ok agentguard rollback 101 --yes
asks 101 $messages
server_saw made-up-third
ok agentguard run 101 --report /root/report -- curl -sS $messages
ok cat /root/report
json '.requests["api.anthropic.com"] | .count == 1 and .received == 19'
ok agentguard status --prometheus
says 'agentguard_proxy_requests_total\{vmid="101"\} 1$' 'agentguard_proxy_up\{vmid="101"\} 1$'

step "A quarantine keeps the CA, and a damaged file refuses only the containers that need it"
authority() { openssl x509 -noout -pubkey -in "/proc/$(init_of 101)/root/usr/local/share/ca-certificates/agentguard.crt"; }
before=$(authority)
rm /tmp/second-event /root/events
agentguard exec 101 -- curl -sSN $messages/cut/events >/root/events 2>&1 &
eventually "a request is under way" grep -qs first /root/events
ok agentguard quarantine 101
log_shows 101 'messages/cut/events  200  sent 0 B, received 13 B'
ok agentguard release 101
same "its authority's key" "$(authority)" "$before"
# The request is logged even if a signal arrives while the supervisor waits for the proxy's last reports.
agentguard exec 101 -- curl -sSN $messages/signalled/events >/root/signalled 2>&1 &
eventually "a request is under way" grep -qs first /root/signalled
supervisor=$(systemctl show --value --property MainPID agentguard-proxy@101)
proxy=$(pgrep --parent "$supervisor")
kill -STOP "$proxy"
for _ in 1 2; do kill -TERM "$supervisor" && sleep 0.05; done
ok kill -CONT "$proxy"
log_shows 101 'messages/signalled/events  200  sent 0 B, received 13 B'
ok systemctl restart agentguard-proxy@101
create 103
cp /etc/pve/priv/agentguard-secrets.json /root/secrets
echo '{"version": "made-up-third"}' >/etc/pve/priv/agentguard-secrets.json
exits 1 agentguard check 101
says damaged
omits made-up
ok agentguard check 103
cat /root/secrets >/etc/pve/priv/agentguard-secrets.json
eventually "its proxy is up" status_says 101 '.proxy_down == null'

step "A clone made by pct, with the profile in its mark, gets no secret"
ok agentguard set profile.keyed --secrets anthropic
ok agentguard set 101 --reset
ok agentguard set 101 --profile keyed --inbound 1-65535
stop 101
ok pct clone 101 102
start 101
start 102
asks 101 $messages
server_saw made-up-third
asks 102 $messages
server_saw '^GET'
server_missed made-up
in_guest 102 'cat /etc/environment'
omits placeholder
ok agentguard allow 102 192.168.10.20:80
holds "a section of its own grants none either" status_says 102 '.profile == "keyed" and .secrets == []'

step "A neighbouring container gets no secret, even through open ports"
address=$(agentguard status 101 --json | jq -r '.containers[0].addresses[0]')
port=$(in-netns-of 101 ss --no-header --listening --tcp --processes | grep '"proxy"' | grep -oP '0\.0\.0\.0:\K\d+')
ip netns exec lanhost ip route add "$api_address" via "$address"
: >"$api_log"
fails ip netns exec lanhost curl -sSk --max-time 2 --connect-to "::$address:$port" $messages
omits 'timed out|refused'
fails ip netns exec lanhost curl -sSk --max-time 2 $messages
server_missed made-up

step "Refused requests do not displace successful ones in the log"
in_guest 101 'curl -sS -X POST "https://api.anthropic.com/v1/other/[1-400]" >/dev/null'
asks 101 $messages/served
log_shows 101 'messages/served  200'
log_shows 101 'refused more requests than the log lists'

step "A secret that is removed while the container is stopped leaves no placeholder"
ok agentguard set 102 --egress internet --secrets anthropic
in_guest 102 'grep placeholder /etc/environment'
stop 102
ok agentguard set 102 --secrets ''
start 102
in_guest 102 'cat /etc/environment'
omits placeholder

step "The key appears nowhere except in its file"
ok agentguard secret list
says 'anthropic +api.anthropic.com +ANTHROPIC_API_KEY +- +101'
{ agentguard secret list --json; agentguard status --json; agentguard check 101 --json; journalctl; ps -eww -o args; } >/root/outputs
cat "/proc/$(init_of 101)/environ" >>/root/outputs
same "the files with a key" \
    "$(grep -rlE --devices=skip 'made-up-(first|second|third|openai)' /srv/pool /etc/pve/ /run/agentguard /var/l{og,ib}/agentguard /root/outputs)" \
    /etc/pve/priv/agentguard-secrets.json
