#!/bin/bash
# Tests the real apt against a mirror that has an SRV record, as Debian's does, in each mode of
# egress by name.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

# downloads HOST: runs the node's apt in the container's network namespace. apt needs /etc/services
# to query SRV records.
downloads() {
    rm -f /root/download
    ok in-netns-of 101 unshare --mount sh -ec "mount --bind /root/resolv.conf /etc/resolv.conf
        /usr/lib/apt/apt-helper -o APT::Sandbox::User=root -o Acquire::Retries=0 -o Acquire::http::Proxy=DIRECT \
            download-file http://$1/InRelease /root/download"
    holds "the file was downloaded" grep -q 'hello from' /root/download
}

echo 'http 80/tcp www' >>/etc/services
echo 'nameserver 10.0.0.20' >/root/resolv.conf
ok ip netns exec far dnsmasq --conf-file=/dev/null --user=root --no-resolv --no-hosts --pid-file=/run/far.pid \
    --bind-interfaces --listen-address=10.0.0.20 --local=/#/ --srv-host=_http._tcp.{mirror,bare}.example.org,edge.example.net,80 \
    --host-record=mirror.example.org,198.51.100.10 --host-record=edge.example.net,198.51.100.11
policy <<<$'[container.101]\nsnapshots = "off"\ndns = ["10.0.0.20"]'
create 101
guard 101
start 101

step "With open egress, apt follows the record"
arrivals watch internet edge 'ip daddr 198.51.100.11'
downloads mirror.example.org
holds "it connected to the record's target" test "$(arrivals count internet edge)" -gt 0

step "learn records only the mirror's own name"
ok agentguard set 101 --egress learn
downloads mirror.example.org
ok agentguard domains 101 --json
json '.learned == ["mirror.example.org"]'

step "An address that the guest cached under learn remains usable"
ok agentguard set 101 --egress allowlist --domains mirror.example.org
reaches 101 internet 198.51.100.10:80

step "The mirror's name or a wildcard is sufficient, and nothing is denied"
for egress in allowlist strict; do
    for domains in mirror.example.org '*.example.org'; do
        ok agentguard set 101 --egress $egress --domains "$domains"
        downloads mirror.example.org
    done
done
is_denied 101 edge.example.net
log_shows 101 'lookup +edge.example.net'
same "denials in the log" "$(agentguard log 101 | grep -cE '^\S+ \S+ +(lookup|blocked) ')" 1

step "An allowlist that names only the record and its target works"
ok agentguard set 101 --egress allowlist --domains _http._tcp.mirror.example.org,edge.example.net
downloads mirror.example.org

step "A mirror without an address keeps its record"
ok agentguard set 101 --domains '*.example.org,edge.example.net'
downloads bare.example.org
