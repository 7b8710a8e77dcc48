#!/bin/bash
# Tests egress = "learn" and "none", and the policy of a clone.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

create 101
start 101
reaches 101 internet 203.0.113.10:80
reaches 101 internet 198.51.100.10:80
gets_through 101 router_dns lan_http
stop 101
guard 101
ok agentguard domains 101
says 'No name is recorded'

step "learn allows every name, but no address without a lookup"
policy <<<$'[container.101]\nsnapshots = "off"\negress = "learn"\ndomains = ["*.example.net"]'
start 101
fetches 101 http://www.example.org/
fetches 101 http://api.example.org/
fetches 101 http://cdn.example.net/
inside 101 'dig nonesuch.example.org'
says NXDOMAIN
log_shows 101 'learned +nonesuch.example.org +no records'
inside 101 'curl -sS http://gone.example.com/; dig -x 198.51.100.10'
log_shows 101 'learned +10.100.51.198.in-addr.arpa +reverse lookup'
log_shows 101 'learned +gone.example.com +no records'
holds "its search-domain variant has no line" not in_log 101 gone.example.com.example.org
cannot_reach 101 internet 203.0.113.10:80
blocked 101 router_dns lan_http
verify 0 101

step "One command turns the learned names into a working allowlist"
ok agentguard domains 101 --json
json '.learned == ["api.example.org", "www.example.org"] and .domains == ["*.example.net"]'
exits 2 agentguard domains 101 --apply
says 'learned: api.example.org' 'add --yes'
ok agentguard domains 101 --apply --dry-run
holds "it still learns" status_says 101 '.egress == "learn"'
learning=$(cat $policy_file)
ok agentguard domains 101 --apply --yes
holds "it is in force at once" status_says 101 '.egress == "allowlist"'
fetches 101 http://api.example.org/
is_denied 101 www.example.com

step "Too many learned names never produce an invalid policy"
applied=$(cat $policy_file)
echo "${learning/'"*.example.net"'/$(seq -f '"n%g.example.com",' 510)}" >$policy_file
exits 1 agentguard domains 101 --apply --yes
says 'can take only 2' "allow 101 '\*.example.org'"
wildcard=$(grep -o 'agentguard allow 101 .*' <<<"$out")
printed=$(agentguard domains 101)
too_long=$(cat $policy_file)
printf '%s\nsnapshots = "off"\n' "$printed" >$policy_file
ok agentguard check 101
same "the names that were left out" "$(grep -c 'does not fit' $policy_file)" 1
echo "$too_long" >$policy_file
ok bash -c "$wildcard"
ok agentguard domains 101 --apply --yes
echo "$applied" >$policy_file

step "A clone does not get unrestricted internet access"
stop 101
ok pct clone 101 102
refused 102 'copy of CT 101' egress
echo $'[container.102]\nsnapshots = "off"\negress = "learn"' >>$policy_file
refused 102 'copy of CT 101'

step "none blocks the internet and DNS, but permits the allow entries and SSH"
policy <<<$'[defaults]\nsnapshots = "off"\negress = "none"\nallow = ["192.168.10.20:11434"]'
start 101
says 'no internet'
cannot_reach 101 internet 198.51.100.10:80
blocked 101 router_dns lan_http
gets_through 101 lan_ollama
ok ip netns exec admin ssh root@192.168.10.51 true
verify 0 101
says 'ping .*blocked +blocked' 'dns .*blocked +blocked'
start 102
