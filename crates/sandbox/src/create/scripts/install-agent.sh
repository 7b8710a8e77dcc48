# shellcheck shell=sh
# Installs an agent's npm package, which is the argument. Runs as root.
set -e
umask 022
npm_config_cache=$(mktemp -d)
export npm_config_cache npm_config_update_notifier=false npm_config_fund=false npm_config_audit=false
trap 'rm -rf "$npm_config_cache"' EXIT
npm install --global "$1"

# Before version 10, npm ignores a package's `libc` field, and also installs the builds for musl.
for modules in /usr/local/lib/node_modules /usr/lib/node_modules; do
    [ ! -d $modules ] || find $modules -maxdepth 5 -type d -name '*-linux-*-musl' -prune -exec rm -rf {} +
done
