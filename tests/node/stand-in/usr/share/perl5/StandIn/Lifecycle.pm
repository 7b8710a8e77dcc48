package StandIn::Lifecycle;

# Starts and stops containers. Callers must hold the config's file lock throughout.
use v5.36;
use PVE::LXC::Config;
use StandIn::Hookscript;
use StandIn::LxcConfig;
use StandIn::Pending;
use StandIn::System qw(output run slurp spew wait_until);

my $configs = 'PVE::LXC::Config';

sub is_running($vmid) { return scalar(slurp('/proc/net/unix') =~ m{\@/var/lib/lxc/$vmid/command$}m) }

# This queries the LXC monitor, so it blocks inside a start hook, as it does on Proxmox.
sub pid($vmid) { return is_running($vmid) ? output(qw(lxc-info --pid --no-humanize --name), $vmid) : undef }

sub unit_is_down($vmid) { return output(qw(systemctl is-active), "pve-container\@$vmid") =~ /^(inactive|failed)$/ }

sub apply_pending($vmid) {
    my $config = $configs->load_config($vmid);
    if (keys $config->{pending}->%*) {
        StandIn::Pending::apply($vmid, $config);
        $configs->write_config($vmid, $config);
    }
    StandIn::LxcConfig::generate($vmid, $config);
    return $config;
}

sub show_warnings($vmid) {
    my @warnings = split /\n/, slurp("/run/pve/ct-$vmid.warnings") // '';
    unlink "/run/pve/ct-$vmid.warnings";
    print STDERR "WARN: $_\n" for @warnings;
    return scalar @warnings;
}

sub start($vmid, $skiplock = 0) {
    my $config = apply_pending($vmid);
    unlink "/run/pve/ct-$vmid.stderr";
    StandIn::Hookscript::call($vmid, $config, 'pre-start');

    spew "/run/lxc/skiplock-$vmid", '' if $skiplock;
    wait_until 10, sub { unit_is_down($vmid) };
    run qw(systemctl start), "pve-container\@$vmid";
    my $up;
    wait_until 300, sub {
        $up = is_running($vmid) && output("lxc-info --state --no-humanize --name $vmid 2>/dev/null") eq 'RUNNING';
        $up || unit_is_down($vmid);
    };
    if (!$up) {
        print STDERR slurp("/run/pve/ct-$vmid.stderr") // '';
        die "startup for container '$vmid' failed\n";
    }

    my $warnings = show_warnings($vmid);
    StandIn::Hookscript::call($vmid, $config, 'post-start');
    say "Task finished with $warnings warning(s)!" if $warnings;
}

sub stop($vmid, @how) {
    return if !is_running($vmid);
    StandIn::Hookscript::call($vmid, $configs->load_config($vmid), 'pre-stop');
    system qw(lxc-stop --name), $vmid, @how;
    wait_until 60, sub { !is_running($vmid) && unit_is_down($vmid) } or die "container did not stop\n";
}

1;
