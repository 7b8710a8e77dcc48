#!/bin/bash
# Tests `set` with every key, with repairs to the policy, and with sections of uncertain ownership.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"

has_line() { holds "the policy has /$1/" grep -qE -- "$1" $policy_file; }

create 101
start 101
gets_through 101 lan_http lan_ollama

step "A container that is not guarded gets a section, and stays unguarded"
policy <<<$'# Ask Kim first.\n[container.101]\nkeep = 2 # few'
ok agentguard set 101 --snapshots off --keep 3 --waive 'dev0: /dev/null,mode=0666' --waive 'lxc.a = b'
says 'not guarded yet'
has_line '^hostname = "ct101"'
has_line '^keep = 3 # few'
has_line '^waive = .*mode=0666", "lxc.a = b"'
holds "it has no mark" test ! -e /etc/pve/firewall/101.fw
ok agentguard enable 101
blocked 101 lan_http lan_ollama

step "A change applies immediately, without the service, and binds the section to the id"
ok systemctl stop agentguard
changes_nothing ok agentguard set 101 --allow 192.168.10.20:80 --dry-run
ok agentguard set 101 --allow 192.168.10.20:80 --delete waive
has_line "^id = .$(id_of 101)"
gets_through 101 lan_http
ok agentguard set 101 --allow http://192.168.10.20:11434 --dns 192.168.10.1 --inbound '22,53/udp' --deny 203.0.113.7
blocked 101 lan_http
gets_through 101 lan_ollama
changes_nothing ok agentguard set 101 --keep 3 --json
json '.ok and .changed == false'
ok agentguard set defaults --allow 192.168.10.20:80 --admins 192.168.20.0/24 --lockout warn
gets_through 101 lan_http
ok agentguard set defaults --delete allow,admins
blocked 101 lan_http
has_line '^# Ask Kim first'

step "A bad value changes nothing"
for words in '101' '101 --keep 0' '101 --domains @cluade' '101 --delete kep' '101 --delete id' '101 --lockout warn' \
    '101 --keep 1 --delete keep' '101 --gateway router' '101 --waive dev0' '999 --keep 1' 'defaults --reset'; do
    # shellcheck disable=SC2086 # several words
    changes_nothing one_line . agentguard set $words
done

step "Errors are repaired one at a time"
policy <<<$'[container.101]\nsnapshots = "off"\nalow = []\nkeep = 0'
exits 1 agentguard set 101 --delete alow
says 'key .keep.' 'agentguard set 101 --keep'
omits 'key .alow.'
ok agentguard set 101 --keep 1

step "An implausible value produces a warning, and its fix resolves the warning"
policy <<'TOML'
[container.101]
snapshots = "off"
domains = ["udp"]
allow = ["127.0.0.1:11434"]
public = ["192.168.10.0/24", "198.18.0.0/15"]
gateway = "10.9.9.9"
[presets]
domains = ["b.example.org"]
TOML
ok agentguard check 101 --json
mapfile -t fixes < <(jq -r '.findings[] | select(.id == "doubtful-entry") | .fix' <<<"$out")
same "the warnings" ${#fixes[@]} 5
for fix in "${fixes[@]}"; do ok sh -c "$fix"; done
ok agentguard check 101
omits 'policy key'
has_line '^public = ."198.18.0.0/15"'

step "A section of uncertain ownership is not adopted implicitly"
for owner in 'hostname = "other"' 'id = "100-000000000001"'; do
    policy <<<$'[container.101]\nsnapshots = "off"\n'"$owner"
    changes_nothing exits 1 agentguard set 101 --keep 2
    says 'set 101 --adopt'
    ok agentguard set 101 --adopt
done

step "A clone with a less strict policy is not accepted implicitly either"
ok agentguard set 101 --egress none
stop 101
ok pct clone 101 102
exits 1 agentguard set 102 --snapshots off --dry-run
says 'copy of CT 101'
exits 1 agentguard set 102 --snapshots off
refused 102 'copy of CT 101'
ok agentguard set 102 --egress none
ok agentguard check 102
