# shellcheck shell=sh
# Creates the user `agent`. Runs as root. The argument is the container's hostname.
set -e
umask 022
id agent >/dev/null 2>&1 || useradd --create-home --shell /bin/bash agent
home=$(echo ~agent)
# Debian's ~/.profile adds ~/.local/bin, where pip installs programs, to PATH only if it exists.
mkdir -p /etc/sudoers.d "$home/.ssh" "$home/.local/bin" "$home/.config/pip"
echo 'agent ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent
chmod 440 /etc/sudoers.d/agent
cp /root/.ssh/authorized_keys "$home/.ssh/"

# This is the system-wide file, so that any other identity takes precedence.
printf '[user]\n\tname = agent\n\temail = agent@%s.invalid\n' "$1" >>/etc/gitconfig
# Without this setting, pip refuses to install outside a virtual environment. It installs into
# ~/.local, so the system's packages are not affected.
printf '[global]\nbreak-system-packages = true\n' >"$home/.config/pip/pip.conf"
chown -hR agent:agent "$home"
