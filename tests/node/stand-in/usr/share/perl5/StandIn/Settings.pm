package StandIn::Settings;

# Implements `pct set`, and the options that `pct create` shares with it.
use v5.36;
use PVE::LXC::Config;
use StandIn::Hookscript;
use StandIn::Lifecycle;
use StandIn::Nic;
use StandIn::Pending;

my $known = join '|', qw(arch cmode console cores cpulimit cpuunits description dev\d+ features hookscript hostname
    lock memory mp\d+ nameserver net\d+ onboot ostype protection rootfs searchdomain startup swap tags timezone tty
    unprivileged);

sub checked($key, $value) {
    die "Unknown option: $key\n" if $key !~ /^($known)$/;
    return StandIn::Nic::complete($value) if $key =~ /^net/;
    return join ';', sort split /[;, ]+/, lc $value if $key eq 'tags';
    StandIn::Hookscript::locate($value) if $key eq 'hookscript';
    return $value;
}

sub set($vmid, %options) {
    my @deletions = split /[,; ]+/, delete $options{delete} // '';
    die "no options specified\n" if !%options && !@deletions;
    die "unable to modify read-only option: 'unprivileged'\n" if grep { $_ eq 'unprivileged' } @deletions, keys %options;
    PVE::LXC::Config->edit($vmid, sub ($config) {
        PVE::LXC::Config->check_lock($config);
        StandIn::Pending::queue($config, $_, undef) for @deletions;
        StandIn::Pending::queue($config, $_, checked($_, $options{$_})) for keys %options;
        StandIn::Pending::apply($vmid, $config, scalar StandIn::Lifecycle::pid($vmid));
    });
}

1;
