#!/bin/bash
# Checks that a secret adds to the guest's trust stores and environment, and that its removal
# restores them. The layouts of Fedora and openSUSE are imitated in a Debian guest.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

proxied=https://api.anthropic.com/v1/models
private=https://shared.example.org/
public=https://www.example.org/

grant() { ok agentguard set 101 --secrets anthropic; }
withdraw() { ok agentguard set 101 --secrets ''; }

# Runs shell code without the environment that `agentguard exec` sets up.
bare() { ok lxc-attach --name 101 --clear-env --set-var PATH=/usr/sbin:/usr/bin -- sh -ec "$1"; }

# trusts FILE URL...: the guest can verify each server with only that file, which it expands.
trusts() { in_guest 101 "for url in ${*:2}; do curl -sS --capath /nonexistent --cacert \"$1\" \$url; done"; }

settings() {
    (cd "$guest" && find etc usr/local var/lib/ca-certificates ! -name 'resolv.conf*' -printf '%p %y %m %U %l\n' -type f -exec sha256sum {} + | sort)
}

is_restored() { holds "the guest's files are as before" diff <(echo "$before") <(settings); }

java_store_has() { grep -qaF 'agentguard proxy' "$guest/$1"; }

serve_apis
set_secret anthropic made-up
sandbox 101
guest=/proc/$(init_of 101)/root
ok agentguard cp /root/ca.crt 101:/etc/lab.crt
# An empty JKS key store with the password "changeit".
printf '\xfe\xed\xfe\xed\0\0\0\2\0\0\0\0' >/root/header
{ printf '\0%s' c h a n g e i t && printf 'Mighty Aphrodite' && cat /root/header; } | openssl sha1 -binary | cat /root/header - >/root/cacerts
ok agentguard cp /root/cacerts 101:/root/cacerts
in_guest 101 'mkdir -p /etc/ssl/certs/java /etc/profile.d /etc/systemd /usr/local /var/lib/ca-certificates
    cp /root/cacerts /etc/ssl/certs/java/; cp /etc/lab.crt /etc/git.crt
    printf "OWN=1\nNODE_EXTRA_CA_CERTS=/etc/lab.crt\n" >/etc/environment; chown 7:7 /etc/environment
    echo "for f in /etc/profile.d/*.sh; do . \$f; done" >/etc/profile
    sed -i "/^root:/s|[^:]*$|/bin/bash|" /etc/passwd
    echo "export GIT_SSL_CAINFO=/etc/git.crt" >/root/.profile
    echo "[ -n \"\$PS1\" ] || return" >/etc/bash.bashrc'
before=$(settings)

step "The CA is added to the guest's own trust settings"
grant
trusts '$NODE_EXTRA_CA_CERTS' $proxied $private
trusts '$GIT_SSL_CAINFO' $proxied $private
trusts '$REQUESTS_CA_BUNDLE' $proxied $public
in_guest 101 "curl -sS --cacert /etc/lab.crt --capath /etc/ssl/certs $proxied"
holds "Java's store has the CA" java_store_has etc/ssl/certs/java/cacerts

step "The variables reach the shell of pct enter, and SSH without PAM"
show='echo "key=$ANTHROPIC_API_KEY"; test -s "$NODE_EXTRA_CA_CERTS"'
ok pct exec 101 -- bash -ic "$show"
says key=agentguard-placeholder
bare "sh -lc '$show'"
says key=agentguard-placeholder
ok ssh "root@$(agentguard status 101 --json | jq -r '.containers[0].addresses[0]')" "$show"
says key=agentguard-placeholder
bare 'cat /etc/sudoers.d/agentguard-proxy /etc/agentguard-proxy/environment'
says '^Defaults env_file=/etc/agentguard-proxy/environment$' '^ANTHROPIC_API_KEY='

step "verify fails while the guest does not trust the proxy, and its fix works"
verify 0 101
bare 'cp /root/cacerts /etc/ssl/certs/java/; sed -i "/END CERTIFICATE/q" /etc/ssl/certs/ca-certificates.crt'
verify 1 101
says 'does not trust the proxy' 'ca-certificates.crt lacks' 'java/cacerts lacks'
ok bash -c "$(grep -o 'systemctl restart agentguard-proxy@101' <<<"$out")"
eventually "verify passes" quietly agentguard verify 101 "${verify_targets[@]}"

step "Withdrawing the secret restores every file"
withdraw
is_restored

step "The guest's lines in /etc/environment survive damage to the block"
grant
bare 'sed -i "/END agentguard/d; /^ANTHROPIC/i INSIDE=1" /etc/environment; echo AFTER=1 >>/etc/environment'
restart 101
guest=/proc/$(init_of 101)/root
same "the links to a CA, after a new one was created" "$(find "$guest/etc/ssl/certs" -name '*.0' | wc -l)" 1
withdraw
same "its environment" "$(paste -sd' ' "$guest/etc/environment")" 'OWN=1 NODE_EXTRA_CA_CERTS=/etc/lab.crt INSIDE=1 AFTER=1'

# other_layout ANCHORS BUNDLE LINK KEY-STORE: moves the guest's roots to where another distribution has them.
other_layout() {
    in_guest 101 "rm -rf /etc/ssl/* /etc/pki; mkdir -p $1 ${2%/*} ${3%/*} ${4%/*} /etc/ssl/certs
        cp /root/roots $2; ln -s $2 $3; cp /root/cacerts $4; chmod 444 $2 $4"
    before=$(settings)
    grant
    trusts '$SSL_CERT_FILE' $proxied $public
    trusts "$3" $proxied $public
    trusts "$1/agentguard.crt" $proxied
    holds "Java's store has the CA" java_store_has "$4"
    withdraw
    is_restored
}
bare 'cp /etc/ssl/certs/ca-certificates.crt /root/roots'

step "Fedora's layout"
extracted=/etc/pki/ca-trust/extracted
other_layout /etc/pki/ca-trust/source/anchors $extracted/pem/tls-ca-bundle.pem /etc/pki/tls/certs/ca-bundle.crt $extracted/java/cacerts

step "openSUSE's layout"
other_layout /etc/pki/trust/anchors /var/lib/ca-certificates/ca-bundle.pem /etc/ssl/ca-bundle.pem /var/lib/ca-certificates/java-cacerts

step "In a guest without a bundle, no variable hides the roots that a program brings along"
bare 'rm -r /etc/ssl/* /var/lib/ca-certificates/* /etc/environment'
before=$(settings)
grant
in_guest 101 "curl -sS $proxied; env"
omits 'SSL_CERT_FILE|REQUESTS_CA_BUNDLE'
withdraw
is_restored
