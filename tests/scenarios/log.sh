#!/bin/bash
# Tests the logging of blocked traffic and of events, and the notifications.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

if [ "$NODE_BOOT" = 2 ]; then
    step "After a reboot of the node"
    ok systemctl is-active agentguard
    ok agentguard log 101
    says 'blocked +192.168.10.20:11434/tcp' 'refusal' 'flood'
    exit
fi

create 101
start 101
gets_through 101 lan_ollama lan_ping ten_net forged_address
stop 101
exits 2 agentguard log 101
says 'not guarded'
guard 101
start 101

step "Each blocked attempt is logged with the entry that would allow it"
agentguard log 101 --follow >/tmp/followed &
follower=$!
blocked 101 lan_ollama lan_ping forged_address
eventually "--follow shows it" grep -q 'blocked .*:11434' /tmp/followed
kill $follower
same "lines that --follow printed twice" "$(uniq --repeated /tmp/followed)" ''
ok agentguard log 101
says '^20[0-9-]{8} [0-9:]{8}  snapshot .*agentguard-base' 'start +LAN blocked' '192.168.10.20 \(icmp\) +x1' 'forged source [0-9.]+; the address in its config is 192.168.10.51'
# shellcheck disable=SC2046 # the command's words
ok $(grep -oP 'to permit: \K.*11434.*' <<<"$out" | sed -n 1p)
gets_through 101 lan_ollama
ok agentguard log 101 --json
json 'any(.events[]; .kind == "blocked" and .destination == {address: "192.168.10.20", protocol: 6, port: 11434} and .count > 0)'
json 'any(.events[]; .kind == "policy" and (.text | contains("11434")))'

step "A blocked inbound client is logged with the entry that would allow it"
in-netns-of 101 /opt/tests/node/network/serve box 18789 >/dev/null
exits 28 ip netns exec lanhost curl -sm1 http://192.168.10.51:18789/
log_shows 101 'inbound +18789 from 192.168.10.20 +x'
ok agentguard log 101
ok bash -c "$(grep -m1 -oP '18789.*to permit: \K.*' <<<"$out")"
ok ip netns exec lanhost curl -sm5 http://192.168.10.51:18789/

step "The log never suggests allowing a whole host, a login port or an admin's machine"
ip netns exec admin ssh -n root@192.168.10.5 'touch /tmp/logged-in; sleep 20' &
eventually "the admin is logged in" test -e /tmp/logged-in
for target in 192.168.10.1:443 192.168.10.5:8006 192.168.20.30:445; do
    in-netns-of 101 socat -u /dev/null TCP:$target,connect-timeout=0.2 || true
    log_shows 101 "$target/tcp +x[0-9]+  (a login|an admin)"
done
ok agentguard log 101
omits 'allow 101 [0-9.]+(:(443|8006|445)/tcp)?$'
kill $!

step "A guest's routine announcements are not logged"
in-netns-of 101 socat -u - UDP4-DATAGRAM:224.0.0.251:5353,ip-add-membership=224.0.0.251:eth0 <<<hello
in-netns-of 101 socat -u - UDP:239.255.255.250:1900 <<<hello
log_shows 101 '239.255.255.250:1900/udp'
ok agentguard log 101
omits '224\.0\.0|IP options'

step "--since"
ok agentguard log 101 --since 10m
says start
ok agentguard log 101 --since "$(date --date tomorrow '+%F %R')"
omits .
exits 2 agentguard log 101 --since whenever
says '10m'

step "Prometheus metrics"
ok agentguard status --prometheus
says '^agentguard_service_up 1$' '^agentguard_container_unconfined\{vmid="101"\} 0$' \
    '^agentguard_blocked_packets_total\{vmid="101",reason="denied"\} [1-9]' '^# TYPE agentguard_blocked_packets_total counter$'
same "lines that are not the text format" "$(grep -vP '^(# (HELP|TYPE) \w+ .+|\w+(\{(\w+="[^"]*",?)+\})? \d+)$' <<<"$out")" ''

step "A scan produces few lines, is reported as a flood, and does not hide later attempts"
# shellcheck disable=SC2016 # Perl's variables
ok in-netns-of 101 perl -MSocket -e 'socket S, AF_INET, SOCK_DGRAM, 0; my $end = time + 5;
    send S, "x", 0, pack_sockaddr_in(1 + $n++ % 65535, inet_aton "10.0.0.20") while time < $end'
log_shows 101 'flood +x[0-9]{4,} '
holds "the log stays small" test "$(find /var/log/agentguard -name '101.*' ! -name '*.pending*' -exec cat {} + | wc -c)" -lt 65536
holds "so does the list of pending targets" test "$(wc -c </var/log/agentguard/101.pending)" -lt 131072
sleep 7
blocked 101 ten_net
log_shows 101 '10.0.0.20:80/tcp'

step "Without the service, a stop still records the blocked attempts"
ok systemctl stop agentguard
sleep 4
in-netns-of 101 socat -u /dev/null TCP:10.0.0.20:4444,connect-timeout=0.3 || true
stop 101
eventually "the stop is logged" grep -q '"stop"' /var/log/agentguard/101.events
holds "so is the attempt" grep -q 4444 /var/log/agentguard/101.blocked
ok systemctl start agentguard

step "A refusal is mailed to root only if no task log shows it"
start 101
ok pct set 101 --features mknod=1
from_inside 101 reboot
mailed 'CT 101: refused to start.*mknod'
eventually "CT 101 is down" is_down 101
refused 101 mknod
same "mails" "$(mails_sent)" 1
holds "no more is waiting" test ! -e /var/lib/agentguard/mail/ct101-refused.txt
reboot_node
