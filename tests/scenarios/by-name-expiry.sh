#!/bin/bash
# Checks that a download continues after its DNS record expires, and that an unused address expires.
# slow: 70 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"

policy <<<$'[defaults]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["*.example.org"]'
create 101
guard 101
start 101
cat >/tmp/trickle <<'SCRIPT'
#!/bin/sh
printf 'HTTP/1.0 200 OK\r\n\r\n'
until [ -e /tmp/finish ]; do echo more; sleep 1; done
echo 'the end'
SCRIPT
chmod +x /tmp/trickle
ip netns exec internet socat TCP-LISTEN:8080,reuseaddr EXEC:/tmp/trickle &

step "A download, an idle session, a UDP flow, and a lookup with no connection"
resolves 101 api.example.org 198.51.100.11
reaches 101 internet 198.51.100.11:80
resolves 101 alias.example.org 198.51.100.12
reaches 101 internet 198.51.100.12:80
connect idle 101 socat - TCP:198.51.100.12:7
connect datagrams 101 socat - UDP:198.51.100.12:7
lxc-attach --name 101 -- curl -sSN --max-time 200 http://www.example.org:8080/ </dev/null >/tmp/download 2>&1 &
download=$!
eventually "the download has begun" grep -q more /tmp/download
reaches 101 internet 198.51.100.10:80

step "The TTL of 5 s and the one-minute grace period expire"
sleep 60
any_admitted() { grep -q 198.51 <<<"$(nft list set netdev agentguard c101_admitted)"; }
eventually "no address is admitted" not any_admitted
for address in 198.51.100.{10,11,12}:80; do cannot_reach 101 internet "$address"; done
log_shows 101 '198.51.100.11:80/tcp +api.example.org .*expired'
carries idle
carries datagrams
touch /tmp/finish
holds "the download succeeds" wait $download
holds "all of it arrived" grep -q 'the end' /tmp/download

step "A new lookup allows the address again"
fetches 101 http://api.example.org/
