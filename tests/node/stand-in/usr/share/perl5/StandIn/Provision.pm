package StandIn::Provision;

# Creates, clones and destroys containers.
use v5.36;
use File::Path 'remove_tree';
use PVE::Cluster;
use PVE::LXC::Config;
use StandIn::ConfigText qw(is_on properties property_text);
use StandIn::GuestFiles;
use StandIn::Lifecycle;
use StandIn::Settings;
use StandIn::Snapshot;
use StandIn::Storage;
use StandIn::System qw(run slurp spew);

my $configs = 'PVE::LXC::Config';

sub firewall_file($vmid) { return "/etc/pve/firewall/$vmid.fw" }

# $build returns the new config. If it dies, the partly created container is removed.
sub add_guest($vmid, $build) {
    $configs->lock_config($vmid, sub {
        PVE::Cluster::check_cfs_quorum();
        my $owner = PVE::Cluster::guests()->{$vmid};
        die "CT $vmid already exists on node '$owner->{node}'\n" if $owner;
        my $config = eval { $build->() } or do {
            my $failure = $@;
            StandIn::Storage::free_all($vmid);
            die "unable to create CT $vmid - $failure";
        };
        $configs->write_config($vmid, { %$config, snapshots => {}, pending => {} });
    });
}

sub create($vmid, $template, %options) {
    my ($storage, $keys) = delete @options{qw(storage ssh-public-keys password)};
    add_guest $vmid, sub {
        my $archive = StandIn::Storage::path($template);
        die "volume '$template' does not exist\n" if !-f $archive;
        my $config = { arch => 'amd64', hostname => "CT$vmid", memory => 512, ostype => 'debian', swap => 512 };
        $config->{unprivileged} = 1 if is_on(delete $options{unprivileged});
        $options{rootfs} //= ($storage // 'local') . ':4';
        $config->{pending}{$_} = StandIn::Settings::checked($_, $options{$_}) for keys %options;
        StandIn::Pending::apply($vmid, $config);

        my $root = StandIn::Storage::path(properties($config->{rootfs})->{volume});
        my @as_guest = $config->{unprivileged} ? qw(lxc-usernsexec -m b:0:100000:65536 --) : ();
        run @as_guest, qw(tar --extract --numeric-owner --file), $archive, '--directory', $root;
        if ($keys) {
            my $path = '/root/.ssh/authorized_keys';
            StandIn::GuestFiles::put($root, $path, slurp("$root$path") . (slurp($keys) // die "can't open '$keys' - $!\n"));
        }
        return $config;
    };
}

sub clone($source, $vmid, %options) {
    add_guest $vmid, sub {
        my $config = $configs->load_config($source);
        $configs->check_lock($config);
        die "Full clone of a running container is only possible from a snapshot\n"
            if StandIn::Lifecycle::is_running($source) && !$options{snapname};
        $config = StandIn::Snapshot::find($config, $options{snapname}) if $options{snapname};
        delete $config->@{qw(parent snaptime template)};
        $config->{$_} = $options{$_} for grep { defined $options{$_} } qw(hostname description);
        $config->{$_} = StandIn::Nic::complete($config->{$_} =~ s/,hwaddr=[^,]*//r) for grep {/^net\d/} keys %$config;
        for my $key (StandIn::Storage::mount_keys($config)) {
            my $mount = properties($config->{$key});
            die "unable to clone mountpoint '$key' (type bind)\n" if $mount->{volume} =~ m{^/};
            $config->{$key} = property_text({ %$mount, volume => StandIn::Storage::copy($mount->{volume}, $vmid, $options{snapname}) });
        }
        my $rules = slurp(firewall_file($source));
        spew firewall_file($vmid), $rules if defined $rules;
        return $config;
    };
}

sub make_template($vmid) {
    $configs->edit($vmid, sub ($config) {
        die "unable to create template, because CT contains snapshots\n" if keys $config->{snapshots}->%*;
        $config->{template} = 1;
    });
}

sub destroy($vmid, $force) {
    $configs->lock_config($vmid, sub {
        PVE::Cluster::check_cfs_quorum();
        $configs->check_lock($configs->load_config($vmid));
        die "unable to destroy CT $vmid - container is running\n" if !$force && StandIn::Lifecycle::is_running($vmid);
        StandIn::Lifecycle::stop($vmid, '--kill');
        StandIn::Storage::free_all($vmid);
        remove_tree "/var/lib/lxc/$vmid";
        unlink firewall_file($vmid), $configs->config_file($vmid);
        PVE::Cluster::write_vmlist();
    });
}

1;
