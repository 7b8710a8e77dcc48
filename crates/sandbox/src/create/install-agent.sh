# shellcheck shell=sh
# Runs as root in a new Debian or Ubuntu guest. The argument is the agent's npm package.
set -e
if ! command -v apt-get >/dev/null; then
    echo "--agent needs a Debian or Ubuntu template; for another, install the agent with --setup" >&2
    exit 1
fi
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet --error-on=any
apt-get install --yes --quiet --no-install-recommends ca-certificates curl git npm sudo
apt-get clean
npm install --global "$1"

id agent >/dev/null 2>&1 || useradd --create-home --shell /bin/bash agent
mkdir -p /etc/sudoers.d /etc/codex /home/agent/.ssh /home/agent/.claude /home/agent/.codex
echo 'agent ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent
chmod 440 /etc/sudoers.d/agent
cp /root/.ssh/authorized_keys /home/agent/.ssh/
# Link the briefing to the paths where each agent reads its global instructions.
ln -sf /etc/agentguard.md /home/agent/.claude/CLAUDE.md
ln -sf /etc/agentguard.md /home/agent/.codex/AGENTS.md
# The container is the sandbox, and in a `run` nobody is there to approve each step.
# An account's connectors and live web access run on the provider's servers, where no allowlist applies.
echo '{"permissions": {"defaultMode": "bypassPermissions"}, "disableClaudeAiConnectors": true}' >/home/agent/.claude/settings.json
printf '%s\n' 'sandbox_mode = "danger-full-access"' 'approval_policy = "never"' 'web_search = "cached"' \
    >/home/agent/.codex/config.toml
# With danger-full-access, Codex turns "cached" into "live" unless a requirement forbids that.
echo 'allowed_web_search_modes = ["cached"]' >/etc/codex/requirements.toml
chmod a+rX /etc/codex /etc/codex/requirements.toml
chown -hR agent:agent /home/agent
