# shellcheck shell=bash disable=SC2154 # checks.sh has $out
# Helpers for the scenarios that test the service. Source this file after all.sh.

service_pid() { systemctl show --property MainPID --value agentguard; }

resolver_pid() { pgrep --parent "$(service_pid)" --full 'internal resolver'; }

# Prints the rules without set elements, sorted so that the order of loading does not matter.
rule_lines() {
    nft --stateless --terse list ruleset | sed -n '/^table [a-z]* agentguard /,/^}/p' |
        awk '/^\t(chain|set|map) / { name = $2 } { print name, $0 }' | grep -P '^\S+ \t\t' | sort
}

rules_are() { [ "$(rule_lines)" = "$1" ]; }

status_says() { agentguard status "$1" --json | quietly jq --exit-status ".containers[0] | $2"; }

await_confined() { eventually "the kernel confines CT $1" status_says "$1" '.kernel == "confined"'; }

in_log() { grep -qE -- "$2" <<<"$(agentguard log "$1")"; }

log_shows() { eventually "the log of CT $1 says /$2/" in_log "$@"; }

mailed() { eventually "root's mail says /$1/" grep -qsE -- "$1" /var/log/node/mail; }

mails_sent() { grep -c '^Subject: agentguard' /var/log/node/mail; }

# inside VMID SHELL-CODE: runs the code with the container's own programs and files. Sets $out and
# $status.
inside() { attempt lxc-attach --name "$1" --clear-env -- sh -c "PATH=/usr/sbin:/usr/bin; $2"; }

# fetches VMID URL-OR-OPTION...
fetches() {
    inside "$1" "curl -sS --max-time 10 ${*:2}"
    says 'hello from'
}

# resolves VMID NAME ADDRESS [DIG-OPTION...]
resolves() {
    inside "$1" "dig +short +tries=1 ${*:4} $2"
    same "the address of $2" "$out" "$3"
}

is_denied() {
    inside "$1" "dig +tries=1 ${*:3} $2"
    says NXDOMAIN 'not in .domains.'
}

upstream_saw() { grep -qiF -- "$1" /var/log/node/dnsmasq-*.log; }

# connections_to VMID HOST ADDRESS:PORT: connects once without a DNS lookup, and prints how many
# packets arrived.
connections_to() {
    arrivals watch "$2" direct "ip daddr ${3%:*} tcp dport ${3#*:} tcp flags syn"
    in-netns-of "$1" socat -u /dev/null "TCP:$3,connect-timeout=0.7" 2>/dev/null || true
    arrivals count "$2" direct
}

declare -A reached=()

reaches() {
    holds "CT $1 reaches $3" test "$(connections_to "$@")" -gt 0
    reached[$3]=1
}

cannot_reach() {
    holds "$3 was reached earlier, so this check is meaningful" test -n "${reached[$3]:-}"
    same "connections from CT $1 to $3" "$(connections_to "$@")" 0
}
