package PVE::LXC::Config;

# A stand-in, not Proxmox's code. Manages a container's config file and its two locks.
use v5.36;
use PVE::Cluster;
use StandIn::ConfigText;
use StandIn::Storage;
use StandIn::System qw(slurp spew with_lock);

sub config_file($class, $vmid) { return "/etc/pve/nodes/pve1/lxc/$vmid.conf" }

sub config_file_lock($class, $vmid) { return "/run/lock/lxc/pve-config-$vmid.lock" }

sub lock_config($class, $vmid, $code) { return with_lock $class->config_file_lock($vmid), 10, $code }

sub load_config($class, $vmid) {
    my $text = slurp($class->config_file($vmid))
        // die "Configuration file 'nodes/pve1/lxc/$vmid.conf' does not exist\n";
    return StandIn::ConfigText::parse($vmid, $text);
}

sub write_config($class, $vmid, $config) {
    spew $class->config_file($vmid), StandIn::ConfigText::render($config);
    PVE::Cluster::write_vmlist($vmid);
}

sub check_lock($class, $config) { die "CT is locked ($config->{lock})\n" if $config->{lock} }

sub foreach_volume($class, $config, $code) {
    for my $key (StandIn::Storage::mount_keys($config)) {
        my $mount = StandIn::ConfigText::properties($config->{$key});
        $code->($key, { %$mount, type => $mount->{volume} =~ m{^/} ? 'bind' : 'volume' });
    }
}

# Loads, changes and writes the config under its lock. Proxmox has no such function.
sub edit($class, $vmid, $change) {
    $class->lock_config($vmid, sub {
        my $config = $class->load_config($vmid);
        $change->($config);
        $class->write_config($vmid, $config);
    });
}

sub snapshot_create($class, $vmid, $name, $save_vmstate, $description = undef) {
    require StandIn::Snapshot;
    StandIn::Snapshot::create($vmid, $name, $description);
}

sub snapshot_delete($class, $vmid, $name, $force = 0) {
    require StandIn::Snapshot;
    StandIn::Snapshot::remove($vmid, $name, $force);
}

1;
