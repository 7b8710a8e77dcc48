#!/bin/bash
# Checks that the datacenter firewall is disabled again unless the admin confirms that they can
# still log in.
# slow: 30 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"
# shellcheck source=lib/trial.sh
. "$(dirname "$0")/lib/trial.sh"

if [ "$NODE_BOOT" = 2 ]; then
    step "After the reboot, the admin stays locked out until the trial expires"
    start_firewall
    eventually "the admin is cut off" not gets_in admin
    await_revert
    logged 'nobody confirmed'
    exit
fi

prepare_trial

step "A shell exits during a trial that locks the admin out"
# The policy names the admin's old address, so the check lets this pass.
policy <<<'admins = ["192.168.10.20"]'
connect shell admin ssh root@192.168.10.5 sh
say_over shell "echo \$\$ >/tmp/shell.pid; agentguard datacenter enable --timeout $trial_seconds"
eventually "the switch is on" is_on
# sshd made the shell the leader of a process group.
ok kill -KILL -- "-$(cat /tmp/shell.pid)"
eventually "the admin is cut off" not gets_in admin
holds "the LAN still gets in" gets_in lanhost

step "The admin regains access without intervening on the node"
await_revert

step "The node reboots during the next trial"
ok ip netns exec admin ssh root@192.168.10.5 agentguard datacenter enable --timeout $((2 * trial_seconds))
says 'warning: .*192.168.20.30' 'datacenter confirm'
holds "the admin is cut off" not gets_in admin
reboot_node
