#!/bin/bash
# Checks that a container does not start if its rules cannot be loaded.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

nft=/usr/sbin/nft
create 101
create 102
start 101
unconfined 101
stop 101
guard 101

step "nft fails, and its error message appears in the task log"
replace $nft 'echo "Error: out of cheese" >&2; exit 1'
refused 101 nft 'out of cheese'
start 102

step "nft reports success but loads nothing"
replace $nft 'cat >/dev/null'
refused 101

step "nft is missing"
rm $nft
refused 101 nft
restart 102

step "nft hangs"
replace $nft 'exec sleep 1234'
refused 101 nft 'timed out|did not (finish|answer)|within'
holds "the hung nft is gone" not pgrep --full --exact 'sleep 1234'

step "nft works again"
restore $nft
start 101
confined 101

step "If nft fails during a reboot from inside, the container stays stopped"
replace $nft 'echo "Error: out of biscuits" >&2; exit 1'
from_inside 101 reboot
logged 'out of biscuits'
eventually "CT 101 is down" is_down 101
