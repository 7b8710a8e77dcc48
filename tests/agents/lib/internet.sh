# shellcheck shell=bash disable=SC2034 # the scripts that source this file use the names
# Serves the package mirrors and the mock model APIs from the `internet` host. The APIs have their public names. This
# file needs only a node that tests/agents/node started.

agents_dir=/opt/tests/agents
mirror_log=/var/log/node/mirror
models_log=/var/log/node/models
mock_ca=/opt/data/ca/ca.crt

# The made-up credentials that the mock APIs accept, by the name of the built-in secret.
declare -A api_keys=([anthropic]=sk-ant-api03-made-up-key [openai]=sk-proj-made-up-key [gemini]=AIza-made-up-key)
subscription_token=sk-ant-oat01-made-up-token

mirror_address=203.0.113.20
mirror_names=(deb.example.org security.example.org debian.example.net npm.example.org pip.example.org wheels.example.org)
models_address=203.0.113.21
models_names=(api.anthropic.com mcp-proxy.anthropic.com claude.ai claude.com platform.claude.com downloads.claude.ai
    raw.githubusercontent.com api.openai.com auth.openai.com chatgpt.com ab.chatgpt.com generativelanguage.googleapis.com
    cloudcode-pa.googleapis.com www.googleapis.com accounts.google.com oauth2.googleapis.com github.com api.github.com)

accept_credential() { install -D /dev/null "/run/mock-credentials/$1"; }

# serve_names SERVER PORT ADDRESS NAME...: serves HTTP and HTTPS for the names. It uses PORT and the next two ports.
serve_names() {
    local server=$1 port=$2 address=$3 name names=''
    for name in "${@:4}"; do
        names+=,DNS:$name
        echo "$address $name" >>/etc/node/records
    done
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "/CN=$server" -CA $mock_ca -CAkey "${mock_ca%.crt}.key" \
        -addext "subjectAltName=${names#,}" -addext basicConstraints=CA:FALSE -keyout "/run/node/$server.key" -out "/run/node/$server.crt" 2>/dev/null
    : >"/var/log/node/$server"
    ip -n internet address add "$address/32" dev eth0
    ip netns exec internet "$agents_dir/servers/$server" "$port" </dev/null &>"/var/log/node/$server.errors"
    ip netns exec internet nghttpx --conf /dev/null --daemon --no-ocsp --errorlog-file /dev/null --backend "127.0.0.1,$port" \
        --frontend "$address,$((port + 1));no-tls" --frontend "$address,$((port + 2))" "/run/node/$server.key" "/run/node/$server.crt" 2>/dev/null
    # The test network's own servers listen on ports 80 and 443 of every address.
    ip netns exec internet nft "table ip $server { chain in { type nat hook prerouting priority 0;
        ip daddr $address tcp dport 80 dnat to $address:$((port + 1)); ip daddr $address tcp dport 443 dnat to $address:$((port + 2)); }; }"
}

# Restarts the router's resolver with more options. It also rereads the records. Its DHCP clients no longer renew every
# few seconds, which would exceed agentguard's rate limit and appear in the log.
restart_resolver() {
    local pid command
    pid=$(cat /run/node/dnsmasq-router.pid)
    mapfile -d '' command < <(grep --null-data -v option:T1 "/proc/$pid/cmdline")
    kill "$pid"
    timeout 10 tail --pid "$pid" --sleep-interval 0.05 --follow /dev/null
    ip netns exec router "${command[@]}" "$@"
}

serve_internet() {
    local credential
    for credential in "${api_keys[@]}" $subscription_token; do accept_credential "$credential"; done
    cat $mock_ca >>/etc/ssl/certs/ca-certificates.crt
    serve_names mirror 8100 $mirror_address "${mirror_names[@]}"
    serve_names models 8200 $models_address "${models_names[@]}"
    # As with Debian's mirrors, apt connects to the target of the SRV record and never looks up the mirror's own name.
    restart_resolver --srv-host=_http._tcp.{deb,security}.example.org,debian.example.net,80
}

# offer_template RELEASE: makes the real Debian template the node's only standard one, and sets $template.
offer_template() {
    local name=debian-$1-standard_$1.9-1_amd64.tar.zst
    rm -f /var/lib/vz/template/cache/debian-*-standard_*
    cp "/opt/data/template-$1/template.tar.zst" "/var/lib/vz/template/cache/$name"
    template=local:vztmpl/$name
}
