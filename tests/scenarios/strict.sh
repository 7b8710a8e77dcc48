#!/bin/bash
# Tests egress = "strict", and entries of the form NAME:PORT.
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

# at_address NAME: asks for that name at the address of www.example.org.
at_address() { asks 101 --resolve "$1:443:198.51.100.10" "https://$1/"; }

sandbox 101
ok agentguard set 101 --egress allowlist --domains www.example.org,lanhost.example.org,cdn.example.net:7

step "An allowlist lets any name and port through at an allowed address"
fetches 101 http://www.example.org:11434/
at_address www.example.com
says 'hello from'
reaches 101 internet 198.51.100.10:443
reaches 101 internet 198.51.100.10:7

step "An entry with a port allows only that port"
resolves 101 cdn.example.net 198.51.100.12
reaches 101 internet 198.51.100.12:7
same "connections to its port 443" "$(connections_to 101 internet 198.51.100.12:443)" 0
ok agentguard explain 101 cdn.example.net:7
ok agentguard explain 101 198.51.100.12:7
exits 1 agentguard explain 101 cdn.example.net:443

step "strict checks the name of each connection"
ok agentguard set 101 --egress strict
asks 101 --verbose https://www.example.org/
says 'hello from internet' 'issuer: CN=toy network'
fetches 101 http://www.example.org/
at_address www.example.com
says 'access denied'
asks 101 --insecure https://198.51.100.10/
says 'access denied'
asks 101 --header 'Host: www.example.com' http://www.example.org/
says 'agentguard: .*not in .domains.' 'status 403'
asks 101 http://www.example.org/ --next --header 'Host: www.example.com' http://www.example.org/
same "pages" "$(grep -c 'hello from' <<<"$out")" 1
log_shows 101 'www.example.com.*by the proxy.*agentguard allow 101 www.example.com'

step "A connection goes to the host that it names, regardless of the address that the guest used"
arrivals watch internet elsewhere 'ip daddr 203.0.113.10'
asks 101 --resolve WWW.example.org:443:203.0.113.10 https://WWW.example.org/
says 'hello from'
same "packets to the guest's choice" "$(arrivals count internet elsewhere)" 0

step "No traffic bypasses the proxy"
avoid_proxy 101
resolves 101 www.example.org 198.51.100.10
cannot_reach 101 internet 198.51.100.10:443
cannot_reach 101 internet 198.51.100.10:7
stop_avoiding 101
reaches 101 internet 198.51.100.12:7
inside 101 'echo x | socat -t1 - UDP:198.51.100.10:443'
log_shows 101 'QUIC is blocked'
log_shows 101 'agentguard allow 101 www.example.org:7'
ok agentguard allow 101 www.example.org:7
reaches 101 internet 198.51.100.10:7
ok agentguard revoke 101 www.example.org:7
cannot_reach 101 internet 198.51.100.10:7

step "The proxy never connects to a local address, regardless of DNS"
arrivals watch lanhost web 'tcp dport 443'
at_address lanhost.example.org
omits 'hello from'
same "packets at the LAN host" "$(arrivals count lanhost web)" 0
log_shows 101 'local address 192.168.10.20'
dns-record nas.example.org 192.168.10.20
exits 1 agentguard allow 101 nas.example.org:7
says 'in its policy, but not open' 'agentguard allow 101 192.168.10.20:7/tcp'
ok agentguard allow 101 192.168.10.20:443
fetches 101 https://lanhost.example.org/

step "explain and verify support the mode"
ok agentguard explain 101 www.example.org
says 'ports 80 and 443'
exits 1 agentguard explain 101 www.example.org:22
exits 1 agentguard explain 101 198.51.100.10:443
verify 0 101
says "foreign name .*blocked +blocked +refused by agentguard's proxy" 'https .*open +open +the server answered'

step "revoke drops only the connections to that name"
ok agentguard allow 101 api.example.org
for name in www api; do
    agentguard exec 101 -- sh -c "sleep 1000 | socat -d -d -t0 - OPENSSL:$name.example.org:443,verify=0" >/root/$name 2>&1 &
    eventually "it is connected" grep -q 'starting data transfer' /root/$name
done
to_host() { ss --no-header --tcp state established dst "$1" | wc -l; }
is_cut() { [ "$(to_host "$1")" = 0 ]; }
ok agentguard revoke 101 api.example.org
eventually "that connection is cut" is_cut 198.51.100.11
same "the other's connections" "$(to_host 198.51.100.10)" 1

step "Revoking the address that an allowed name resolved to also drops the connections"
agentguard exec 101 -- sh -c "sleep 1000 | socat -d -d -t0 - OPENSSL:198.51.100.10:443,snihost=lanhost.example.org,verify=0" >/root/lan 2>&1 &
eventually "it is connected" grep -q 'starting data transfer' /root/lan
same "its connections" "$(to_host 192.168.10.20)" 1
ok agentguard revoke 101 192.168.10.20:443
eventually "that connection is cut" is_cut 192.168.10.20

step "A quarantine drops the connections"
ok agentguard quarantine 101
same "connections" "$(to_host 198.51.100.10)" 0
ok agentguard release 101
fetches 101 https://www.example.org/

step "The proxy and the DNS parser are unprivileged"
filters_of() { grep -oP '^Seccomp_filters:\s*\K.*' "/proc/$1/status"; }
for pid in "$(proxy_pid 101)" "$(resolver_pid)"; do
    ok cat "/proc/$pid/status"
    says '^Uid:\s+65534' '^CapEff:\s+0+$' '^NoNewPrivs:\s+1'
    same "its own system call filters" $(($(filters_of "$pid") - $(filters_of "$(grep -oP '^PPid:\s*\K.*' <<<"$out")"))) 1
    same "its files" "$(ls -A "/proc/$pid/root/")" ''
done

step "While the proxy is stopped, traffic is blocked, and status reports why"
# The service would start the proxy again.
ok systemctl stop agentguard
ok systemctl stop agentguard-proxy@101
cannot_reach 101 internet 198.51.100.10:443
ok agentguard status
says 'the proxy is down' 'systemctl restart agentguard-proxy@101'
verify 1 101
ok systemctl restart agentguard-proxy@101
ok systemctl start agentguard
eventually "it is up" status_says 101 '.proxy_down == null'
killed=$(proxy_pid 101)
kill -KILL "$killed"
eventually "status names the signal" status_says 101 '.proxy_down.because // "" | test("SIGKILL")'
eventually "it comes back by itself" status_says 101 '.proxy_down == null'
fetches 101 https://www.example.org/

step "A flood affects only the guest that sends it"
sandbox 102
ok agentguard set 102 --egress strict --domains www.example.org
in-netns-of 101 perl -MIO::Socket::IP -e 'my @all = map { IO::Socket::IP->new(PeerAddr => "198.51.100.10:443", Blocking => 0) } 1 .. 900; sleep 1000' &
flooder=$!
is_full() { [ "$(find "/proc/$(proxy_pid 101)/fd" | wc -l)" -gt 512 ]; }
eventually "the proxy is full" is_full
holds "it holds no more than its limit" test "$(find "/proc/$(proxy_pid 101)/fd" | wc -l)" -lt 550
fetches 102 https://www.example.org/
kill $flooder
fetches 101 https://www.example.org/

step "The proxy stops with its container, or when it is no longer needed"
ok pct set 101 --net0 "$(setting 101 net0),firewall=1"
is_online() { agentguard exec 101 -- curl -sS --max-time 2 https://www.example.org/ </dev/null; }
eventually "it follows a NIC that was plugged again" is_online
reboot_inside 101
fetches 101 https://www.example.org/
stop 101
ok agentguard set 102 --egress allowlist
holds "no proxy is left" not pgrep --exact proxy
