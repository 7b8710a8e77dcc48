# shellcheck shell=sh
# Creates the user `agent`. Runs as root. The argument is the container's hostname.
set -e
umask 022
id agent >/dev/null 2>&1 || useradd --create-home --shell /bin/bash agent
home=~agent
# Debian's ~/.profile adds ~/.local/bin, where pip installs programs, to PATH only if it exists.
mkdir -p /etc/sudoers.d "$home/.ssh" "$home/.local/bin" "$home/.config/pip"
echo 'agent ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent
chmod 440 /etc/sudoers.d/agent
cp /root/.ssh/authorized_keys "$home/.ssh/"

# The agents' launchers are in /usr/local/sbin. That directory is in the PATH of root, sudo and
# systemd, but on Debian not in that of a user's SSH commands and login shells.
grep -qs '^PATH=' /etc/environment ||
    printf '\nPATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n' >>/etc/environment
mkdir -p /etc/profile.d
cat >/etc/profile.d/agentguard-path.sh <<'PROFILE'
case :$PATH: in *:/usr/local/sbin:*) ;; *) PATH=/usr/local/sbin:$PATH ;; esac
PROFILE

# This is the system-wide file, so that any other identity takes precedence.
printf '[user]\n\tname = agent\n\temail = agent@%s.invalid\n' "$1" >>/etc/gitconfig
# Without this setting, pip refuses to install outside a virtual environment. It installs into
# ~/.local, so the system's packages are not affected.
printf '[global]\nbreak-system-packages = true\n' >"$home/.config/pip/pip.conf"
chown -hR agent:agent "$home"
