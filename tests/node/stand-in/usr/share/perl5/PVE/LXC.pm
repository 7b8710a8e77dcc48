package PVE::LXC;

# A stand-in, not Proxmox's code. Provides the functions that the helpers call, and loads the
# modules that the real one loads.
use v5.36;
use PVE::Cluster;
use PVE::GuestHelpers;
use PVE::LXC::Config;
use PVE::RPCEnvironment;
use StandIn::Snapshot;
use StandIn::System 'run';

sub check_running($vmid) { return StandIn::Lifecycle::is_running($vmid) }

sub mountpoint_mount($mount, $root, $storages, $snapshot = undef) {
    die "cannot mount subvol snapshots for storage type 'btrfs'\n" if $snapshot;
    run qw(mount --bind), StandIn::Storage::path($mount->{volume}), $root . ($mount->{mp} // '');
}

1;
