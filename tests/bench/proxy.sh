#!/bin/bash
# Measures the proxy's overhead, compared with a direct connection and with mitmproxy if it is
# installed.
# shellcheck disable=SC2016,SC2069 # Perl expands it; curl writes its figures to standard error
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=../scenarios/lib/copies.sh
. "$(dirname "$0")/../scenarios/lib/copies.sh"
# shellcheck source=../scenarios/lib/api.sh
. "$(dirname "$0")/../scenarios/lib/api.sh"

serve_apis
mkdir /root/www
truncate --size 400M /root/www/large
(cd /root/www && exec ip netns exec internet openssl s_server -quiet -WWW -accept 8445 -cert /root/api.crt -key /root/api.key) >/dev/null 2>&1 &
ip netns exec internet nft 'add rule ip api in ip daddr 203.0.113.10 tcp dport 443 redirect to :8445'
dns-record git.example.org 203.0.113.10

declare -A vmids=([direct]=101 [strict]=102 [secret]=103 [mitmproxy]=101)
create 101
start 101
sandbox 102
sandbox 103
set_secret bench made-up --host api.github.com,git.example.org --header 'x-api-key: {}'
ok agentguard set 102 --egress strict --domains api.anthropic.com,api.github.com,git.example.org
set_secret anthropic made-up
ok agentguard set 103 --egress strict --secrets bench,anthropic

# This covers both the proxy and its supervisor.
memory() {
    local pid
    for pid in "$(proxy_pid 103)" "$(systemctl show --property MainPID --value agentguard-proxy@103)"; do cat "/proc/$pid/smaps_rollup"; done |
        awk '$1 == "Pss:" { sum += $2 } END { printf "%.1f", sum / 1024 }'
}
result 'memory of an idle proxy and its supervisor, MiB' "$(memory)" '< 10'

variants=(direct strict secret)
if command -v mitmdump >/dev/null; then
    variants+=(mitmproxy)
    mitmdump --quiet --listen-port 3128 --ssl-insecure --set stream_large_bodies=1 --modify-headers /~q/x-api-key/made-up >/dev/null 2>&1 &
    eventually "mitmproxy listens" quietly curl --silent http://127.0.0.1:3128/
else
    echo 'result: NOT RUN: the comparison with mitmproxy, which this root lacks'
fi

# fetch VARIANT FIGURE CURL-ARGUMENT...: prints the curl write-out variable FIGURE for each URL.
fetch() {
    local through=()
    [ "$1" != mitmproxy ] || through=(--proxy 192.168.10.5:3128)
    in-netns-of "${vmids[$1]}" curl -sS --fail --fail-early --insecure --http1.1 "${through[@]}" --write-out "%{stderr}%{$2}\n" \
        --resolve "api.github.com:443:$api_address" --resolve git.example.org:443:203.0.113.10 "${@:3}" 2>&1 >/dev/null
}

in_ms() { awk '{ print $1 * 1000 }'; }

# Each round trip is two events, one in each direction.
echoes() {
    in-netns-of "${vmids[$1]}" perl -MIPC::Open2 -MTime::HiRes=time -e '
        open2(my $from, my $to, "socat", "-", "OPENSSL:$ARGV[0]:443,snihost=api.github.com,verify=0,nodelay");
        print $to "GET / HTTP/1.1\r\nHost: api.github.com\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        1 until <$from> eq "\r\n";
        for (1 .. 50) { my $start = time; print $to "event\n"; <$from> =~ /echo/ or die; print((time - $start) * 500, "\n") }' "$api_address"
}

once() {
    fetch "$1" time_total 'https://api.github.com/[1-41]' | sed 1d | in_ms | sample "request-$1"
    for _ in {1..5}; do fetch "$1" time_total https://api.github.com/; done | in_ms | sample "connection-$1"
    [ "$1" = mitmproxy ] || echoes "$1" | sample "event-$1"
}
interleave 15 once "${variants[@]}"

# conversation TURNS: generates a typical agent request, with about 1 kB of source code and tool
# calls per turn.
conversation() {
    jq --null-input --compact-output --argjson turns "$1" '{model: "m", messages: [range($turns) as $turn |
        {role: "assistant", content: [{type: "tool_use", id: "t\($turn)", name: "read", input: {url: "https://example.org/\($turn)"}}]},
        {role: "user", content: [{type: "tool_result", tool_use_id: "t\($turn)",
            content: ([range(17) | "    let value\(. * $turn) = lookup(\"key \(. + $turn)\")?;\n"] | add)}]}]}'
}
conversation 1 >/root/small
conversation 1080 >/root/large
gzip --stdout /root/large >/root/gzipped

# These requests use the built-in secret, so the proxy inspects their bodies under strict egress.
inspected() {
    local body encoding
    for body in small large gzipped; do
        encoding=identity
        [ $body != gzipped ] || encoding=gzip
        fetch "$1" time_total --resolve "api.anthropic.com:443:$api_address" --header Expect: --header 'Content-Type: application/json' \
            --header "Content-Encoding: $encoding" --data-binary @/root/$body 'https://api.anthropic.com/v1/messages?[1-11]' |
            sed 1d | in_ms | sample "$body-$1"
    done
}
interleave 15 inspected direct secret

download() { fetch "$1" speed_download https://git.example.org/large | awk '{ print $1 * 8 / 1e9 }' | sample "download-$1"; }
interleave 3 download "${variants[@]}"

added() { calculate "$(median "$1-$2") - $(median "$1-direct")"; }
for variant in strict secret; do
    result "added to a request, $variant, ms" "$(added request $variant)" '< 1'
    result "added to an event, $variant, ms" "$(added event $variant)" '< 1'
    result "added to a new connection, $variant, ms" "$(added connection $variant)" '< 5'
done
result "added to an inspected request of $(wc --bytes </root/small) bytes, ms" "$(added small secret)" '< 1'
result "added to an inspected request of $(wc --bytes </root/large) bytes, ms" "$(added large secret)" '< 10'
result 'added to the same request with gzip, ms' "$(added gzipped secret)" '< 10'
ratio 'a download under strict, against direct, Gbit/s' download-strict download-direct '>= 0.7'
ratio 'through a secret, against direct' download-secret download-direct
if [ ${#variants[@]} = 4 ]; then
    result "added to a request, against mitmproxy's $(added request mitmproxy) ms" "$(calculate "$(added request secret) / $(added request mitmproxy)")" '< 0.33'
    ratio 'a download through a secret, against mitmproxy' download-secret download-mitmproxy '>= 3'
fi

in-netns-of 103 curl -sSN --insecure --http1.1 --parallel --parallel-immediate --parallel-max 200 \
    --resolve "api.github.com:443:$api_address" 'https://api.github.com/[1-200]/events' >/root/events 2>/dev/null &
all_stream() { [ "$(grep -c first /root/events)" = 200 ]; }
eventually "200 streams are open" all_stream
result 'memory with 200 streams, MiB' "$(memory)" '< 50'
