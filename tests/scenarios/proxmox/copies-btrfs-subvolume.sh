#!/bin/bash
# Tests `diff`, `cp`, `clone` and `run` on a btrfs subvolume.
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/copies.sh
. "$(dirname "$0")/../lib/copies.sh"
same "the node's kind" "$NODE_KIND" proxmox

works_on pool:0 true
