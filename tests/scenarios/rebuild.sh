#!/bin/bash
# Tests what `create --agent` checks and records, and that `rebuild` repeats it.
# slow: 45 s
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

authorize_admin
add_scripted_template
serve_apis
cd /root
mkdir -p /etc/pve/firewall /etc/agentguard/agents
new=(agentguard create --disk 0 "${verify_targets[@]}" --template local:vztmpl/scripted.tar.zst --hostname box)
rebuild=(agentguard rebuild box "${verify_targets[@]}")

step "Mistakes are refused before anything is created"
changes_nothing one_line 'no agent .claud.; choose from claude, codex, gemini' "${new[@]}" --agent claud
changes_nothing one_line 'first run: agentguard secret set anthropic' "${new[@]}" --secrets anthropic
changes_nothing one_line '4095 is not in' "${new[@]}" --vlan 4095
ok "${new[@]}" --vlan 20 --dry-run
says 'would create .*,tag=20'

step "An agent that cannot start is not handed over"
take_stock
one_line 'Gemini CLI needs Node.js 20 or later, but this template has Node.js 18.*destroyed again' "${new[@]}" --agent claude,gemini
sed 's/^command = .*/command = "false"/' /usr/share/agentguard/agents/codex.toml >/etc/agentguard/agents/mine.toml
one_line 'cannot start Codex.*destroyed again' "${new[@]}" --agent mine
nothing_is_left

step "Two agents share a sandbox, and the setup script's instructions survive"
set_secret anthropic sk-ant-api03-made-up
cat >setup <<'SETUP'
echo "Always use tabs." >/home/agent/.claude/CLAUDE.md
curl -sS --max-time 5 http://www.example.com/ >/root/from-setup
SETUP
ok "${new[@]}" --agent claude,codex --secrets anthropic --setup setup --ip 192.168.10.60/24
says '^Next:' 'agentguard run box .* -- claude -p' 'agentguard secret set openai && agentguard set box --secrets anthropic,openai'
ok agentguard exec box -- sh -c 'cat ~/.claude/CLAUDE.md ~/.codex/AGENTS.md /etc/gitconfig; echo "$ANTHROPIC_API_KEY"'
says 'Always use tabs' '@/etc/agentguard.md' 'read /etc/agentguard.md' 'email = agent@box.invalid' agentguard-placeholder
ok agentguard exec box -- grep -x 'allowed_web_search_modes = ."cached".' /etc/codex/requirements.toml
ok agentguard explain box api.openai.com
changes_nothing one_line 'CT 100 already has the hostname' "${new[@]}"
changes_nothing one_line 'CT 100 already has the hostname' agentguard clone box --hostname BOX

step "A run says when the sandbox differs from its base, and gets no rotating login"
ok agentguard run box --report report.json -- true
omits 'since its base'
same "the report" "$(jq .source_differs report.json)" false
ok agentguard exec box -- sh -c 'echo "{\"claudeAiOauth\": {\"refreshToken\": \"made-up\"}}" >~/.claude/.credentials.json'
ok agentguard run box -- true
says 'CT 100 has changed since its base.*/home/agent/.claude/.credentials.json'
ok agentguard snapshot box --base --yes
ok agentguard run box --report report.json -- sh -c 'touch ~/.claude/new; test ! -e ~/.claude/.credentials.json'
says 'the copy is not signed in'
same "the run's changes" "$(jq -r '.changes.files[].path' report.json)" /home/agent/.claude/new
ok agentguard exec box -- grep -q made-up /home/agent/.claude/.credentials.json

step "A failed rebuild keeps the old sandbox"
ok agentguard revoke box cdn.example.net
ok agentguard allow box 192.168.10.20:11434
ok pct set 100 --cores 3
section() { sed -n "/^\[container.$1\]/,/^\[/p" "$policy_file" | grep ' = ' | grep -v '^id ' | sort; }
before=$(section 100)
changes_nothing one_line 'add --yes' "${rebuild[@]}"
changes_nothing ok "${rebuild[@]}" --dry-run
dns-record www.example.com
exits 2 "${rebuild[@]}" --yes
says 'cannot run the setup script.*CT 101 was destroyed again; CT 100 is kept'
ok agentguard exec box -- test -e /home/agent/.claude/.credentials.json
dns-record www.example.com 203.0.113.10

step "rebuild repeats the create, with the present config and policy"
rm setup
ok "${rebuild[@]}" --yes --json
json '.replaced == 100 and .vmid == 101 and .address == "192.168.10.60" and .snapshot == "agentguard-base"'
json '.learned == ["cdn.example.net"]'
same "the policy" "$(section 101)" "$before"
holds "the old sandbox and its recipe are gone" test -z "$(section 100; find /etc/pve/lxc/ /etc/pve/priv -name '*100.*')"
ok pct config 101
says 'cores: 3' 'hostname: box'
ok agentguard exec box --user root -- sh -c 'test ! -e ~agent/.claude/.credentials.json && cat from-setup && codex --version'
says 'hello from internet'

step "--keep stops and renames the old sandbox"
ok "${rebuild[@]}" --keep
holds "it is stopped" is_down 101
ok agentguard cp box-old-101:/root/from-setup kept
ok agentguard exec box -- true
ok agentguard clone box --hostname copy
changes_nothing one_line 'no record of a .create.' agentguard rebuild copy --yes "${verify_targets[@]}"
