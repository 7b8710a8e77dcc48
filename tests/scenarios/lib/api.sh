# shellcheck shell=bash disable=SC2154,SC2034,SC2016 # checks.sh has $out; scenarios use the names; sh expands it
# Mock API servers for the scenarios that test secrets. Source this file after all.sh.

api_address=203.0.113.11
api_log=/var/log/node/api
api_names=(api.anthropic.com api.openai.com github.com api.github.com shared.example.org)

# front HOST PORT: starts the mock API behind an HTTPS front end that supports HTTP/1.1 and HTTP/2.
front() {
    ip netns exec "$1" /opt/tests/scenarios/lib/mock-api 8080 >/dev/null 2>&1
    ip netns exec "$1" nghttpx --conf /dev/null --daemon --frontend "0.0.0.0,$2" --backend 127.0.0.1,8080 --no-ocsp \
        --backend-read-timeout 1h --frontend-read-timeout 1h --frontend-http2-read-timeout 1h --frontend-http2-max-concurrent-streams 256 \
        --no-location-rewrite --errorlog-file /dev/null /root/api.key /root/api.crt 2>/dev/null
}

# Starts the mock servers, with a certificate that the node trusts. All names share one address, as
# on a CDN.
serve_apis() {
    local name names=DNS:git.example.org new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
    for name in "${api_names[@]}"; do
        names+=,DNS:$name
        dns-record "$name" $api_address
    done
    "${new[@]}" -subj /CN=mock -keyout /root/ca.key -out /root/ca.crt 2>/dev/null
    "${new[@]}" -subj /CN=api -CA /root/ca.crt -CAkey /root/ca.key -addext "subjectAltName=$names" -addext basicConstraints=CA:FALSE \
        -keyout /root/api.key -out /root/api.crt 2>/dev/null
    cat /root/ca.crt >>/etc/ssl/certs/ca-certificates.crt
    : >$api_log
    front internet 8444
    ip netns exec internet nft "table ip api { chain in { type nat hook prerouting priority 0; ip daddr $api_address tcp dport 443 redirect to :8444; }; }"
}

# set_secret NAME VALUE [OPTION...]
set_secret() { ok sh -c 'value=$1; shift; echo "$value" | agentguard secret set "$@"' - "$2" "$1" "${@:3}"; }

# asks VMID CURL-ARGUMENT...: clears the server's log, and runs curl in the container. Stores the
# body and the HTTP status in $out.
asks() {
    : >$api_log
    attempt agentguard exec "$1" -- curl -sS --max-time 10 --write-out ' status %{http_code} over %{http_version}' "${@:2}"
}

server_saw() { holds "the server saw /$1/" grep -qiE -- "$1" $api_log; }

server_missed() { holds "the server did not see /$1/" not grep -qiE -- "$1" $api_log; }

proxy_pid() { pgrep --parent "$(systemctl show --property MainPID --value "agentguard-proxy@$1")" --exact proxy; }

# Makes the guest's connections bypass the proxy, as root in the guest could.
avoid_proxy() {
    ok in-netns-of "$1" nft 'table ip avoid { chain out { type filter hook output priority raw; meta l4proto tcp notrack; }; }'
}

stop_avoiding() { ok in-netns-of "$1" nft delete table ip avoid; }
