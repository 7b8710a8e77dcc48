# shellcheck shell=bash
# The common helpers. Every scenario sources this file first.
set -euo pipefail

# Refuse to run outside a test node, because scenarios break packages and rewrite /etc/pve.
if [ ! -e /run/node-booting ]; then
    echo "a scenario runs only on a throwaway node: use tests/scenarios/run" >&2
    exit 2
fi

# shellcheck source=checks.sh
. "${BASH_SOURCE%/*}/checks.sh"
# shellcheck source=containers.sh
. "${BASH_SOURCE%/*}/containers.sh"
# shellcheck source=traffic.sh
. "${BASH_SOURCE%/*}/traffic.sh"
# shellcheck source=leaks.sh
. "${BASH_SOURCE%/*}/leaks.sh"
# shellcheck source=probes.sh
. "${BASH_SOURCE%/*}/probes.sh"
