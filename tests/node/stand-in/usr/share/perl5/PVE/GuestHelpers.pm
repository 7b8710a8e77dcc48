package PVE::GuestHelpers;

# A stand-in, not Proxmox's code.
use v5.36;
use StandIn::System 'with_lock';

sub guest_migration_lock($vmid, $timeout, $code, @arguments) {
    return with_lock "/var/lock/pve-manager/pve-migrate-$vmid", $timeout, sub { $code->(@arguments) };
}

1;
