#!/bin/bash
# Checks that abusive DNS traffic from one guest neither affects another guest nor inflates the
# service's resource use.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

policy <<<$'[defaults]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["*.example.org"]'
for vmid in 101 102; do
    create $vmid
    guard $vmid
    start $vmid
done
service=$(service_pid) resolver=$(resolver_pid)

step "The process that parses DNS packets is unprivileged"
ok cat "/proc/$resolver/status"
says '^Uid:(\s+65534){4}' '^Gid:(\s+65534){4}' '^CapPrm:\s+0+$' '^CapEff:\s+0+$' '^NoNewPrivs:\s+1' '^Seccomp:\s+2'
same "its files" "$(ls -A "/proc/$resolver/root/")" ''
same "its interfaces that are up" "$(nsenter --target "$resolver" --net ip -brief link show up)" ''

# beside ABUSE...: checks that CT 102 can resolve and connect while CT 101 runs the abusive command.
beside() {
    local abuser rounds=0
    in-netns-of 101 dns-load "$@" &
    abuser=$!
    while [ -d /proc/$abuser ]; do
        resolves 102 www.example.org 198.51.100.10
        resolves 102 api.example.org 198.51.100.11 +tcp
        rounds=$((rounds + 1))
        sleep 0.5
    done
    holds "dns-load $1 ran to its end" wait $abuser
    holds "CT 102 asked meanwhile" test $rounds -gt 1
}

step "Malformed queries"
beside malformed 3000
step "Slow TCP clients"
beside slow 300 4
step "Floods of denied names and of forwarded names"
beside flood example.com 6
beside flood example.org 6
forwarded=$(grep -c 'query.* n[0-9]*.example.org' /var/log/node/dnsmasq-router.log)
holds "the resolver got some hundreds of them, not $forwarded" test "$forwarded" -gt 100 -a "$forwarded" -lt 1000

step "After the floods"
same "the processes" "$(service_pid) $(resolver_pid)" "$service $resolver"
peak=$(awk '/^VmHWM/ { sum += $2 } END { print sum }' "/proc/$service/status" "/proc/$resolver/status")
holds "they never held more than 48 MiB, but $peak KiB" test "$peak" -lt 49152
holds "nothing panicked" not grep -q panicked <<<"$(journalctl --unit agentguard)"
log_shows 101 'flood .*DNS queries over the rate limit'
holds "its log stays short" test "$(agentguard log 101 | wc -l)" -lt 300
holds "CT 102 is not accused" not in_log 102 flood

step "CT 101 receives answers again once its rate limit has recovered"
eventually "its lookups go upstream again" quietly in-netns-of 101 dns-load time www.example.org
fetches 101 http://www.example.org/

step "The limit counts addresses, regardless of how many names resolve to them"
for name in {1..65}; do
    seq -f "203.0.113.%g same$name.example.org" 101 164
    seq -f "198.20.$name.%g own$name.example.org" 1 64
done >>/etc/node/records
dns-record reload.example.org 198.51.100.12
ok in-netns-of 102 dig +noall +comments @127.0.0.1 same{1..65}.example.org
says NOERROR
omits SERVFAIL
holds "CT 102 has not reached it" not in_log 102 flood
ok in-netns-of 102 dig +noall +comments @127.0.0.1 own{1..65}.example.org
says SERVFAIL
log_shows 102 'flood .*own6[34].example.org failed: at most 4096 addresses'
holds "the rate limit is not blamed" not in_log 102 'rate limit'
resolves 102 www.example.org 198.51.100.10
