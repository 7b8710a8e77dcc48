#!/bin/bash
# Probes for leaks with firewall=1, which adds a bridge between the container and the LAN.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

close_every_leak "$(on_lan 101),firewall=1"
