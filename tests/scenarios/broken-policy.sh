#!/bin/bash
# Checks that `revoke`, `quarantine` and `disable` work despite errors in the policy.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

printf '#!/bin/sh\n' >/var/lib/vz/snippets/mine.sh
chmod +x /var/lib/vz/snippets/mine.sh
create 101 --hookscript local:snippets/mine.sh
start 101
gets_through 101 "${everyday_probes[@]}" lan_ollama ten_net public_host
ok agentguard enable 101
ok agentguard allow 101 192.168.10.20:11434 10.0.0.20
cp $policy_file /tmp/good

mend() {
    policy </tmp/good
    eventually "the good policy is in force" status_says 101 '.kernel == "confined" and (.doors | length) == 2'
}

for mistake in 'alow = []' $'[defaults]\nkeep = 0' $'[container.102]\nallow = [' $'[container.102]\n[container.102]'; do
    step "revoke, with this at the end of the file: ${mistake//$'\n'/ }"
    policy <<<"$(cat /tmp/good)"$'\n'"$mistake"
    ok agentguard revoke 101 10.0.0.20
    says '10.0.0.20 is closed' warning
    blocked 101 ten_net
    gets_through 101 lan_ollama
    same "the file" "$(cat $policy_file)" "$(sed 's/, "10.0.0.20"//' /tmp/good)"$'\n'"$mistake"
    mend
done

step "If the container's section is invalid TOML, revoke still closes the port and reports for how long"
policy <<<"$(cat /tmp/good)"$'\ndeny = ['
exits 1 agentguard revoke 101 10.0.0.20 --json
found not-saved
blocked 101 ten_net

step "quarantine"
ok agentguard quarantine 101
blocked 101 lan_ollama public_host
policy </tmp/good
ok agentguard release 101

step "disable restores the previous hookscript"
policy <<<"$(cat /tmp/good)"$'\n[defaults\n'
ok agentguard disable 101
same "its hookscript" "$(setting 101 hookscript)" local:snippets/mine.sh
unconfined 101

step "If the previous hookscript cannot be read from the policy, disable reports that"
policy </tmp/good
ok agentguard enable 101
policy <<<"$(cat /tmp/good)"$'\ndeny = ['
ok agentguard disable 101
says 'pct set 101 --hookscript local:snippets/mine.sh'
unconfined 101
