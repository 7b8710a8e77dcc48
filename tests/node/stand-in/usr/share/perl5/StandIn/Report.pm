package StandIn::Report;

# Prints the output of the read-only `pct` commands.
use v5.36;
use POSIX 'strftime';
use PVE::Cluster;
use PVE::LXC::Config;
use StandIn::ConfigText;
use StandIn::Lifecycle;
use StandIn::Pending;
use StandIn::Snapshot;

my $configs = 'PVE::LXC::Config';

sub state_of($vmid) { return StandIn::Lifecycle::pid($vmid) ? 'running' : 'stopped' }

sub status($vmid, %) {
    $configs->load_config($vmid);
    say 'status: ', state_of($vmid);
}

sub list(%) {
    my $guests = PVE::Cluster::guests();
    my @here = grep { -e $configs->config_file($_) } sort { $a <=> $b } keys %$guests or return;
    my $row = "%-10s %-10s %-12s %-20s\n";
    printf $row, qw(VMID Status Lock Name);
    printf $row, $_, state_of($_), map { $_ // '' } $configs->load_config($_)->@{qw(lock hostname)} for @here;
}

sub config($vmid, %options) {
    my $config = $configs->load_config($vmid);
    if ($options{snapshot}) {
        $config = StandIn::Snapshot::find($config, $options{snapshot});
    } elsif (!$options{current}) {
        delete $config->@{ StandIn::Pending::deletions($config) };
        $config = { %$config, $config->{pending}->%* };
        delete $config->{delete};
    }
    my @lines = split /^/, StandIn::ConfigText::settings($config);
    push @lines, 'description: ' . StandIn::ConfigText::escape($config->{description}) . "\n" if $config->{description};
    print sort(grep { !/^lxc\./ } @lines), grep {/^lxc\./} @lines;
}

sub snapshots($vmid, %) {
    my $config = $configs->load_config($vmid);
    my %all = ($config->{snapshots}->%*, current => { parent => $config->{parent}, description => 'You are here!' });
    my $branch = sub ($parent, $indent) {
        for my $name (grep { ($all{$_}{parent} // '') eq $parent } sort keys %all) {
            my ($time, $description) = $all{$name}->@{qw(snaptime description)};
            printf "%-32s %-23s %s\n", "$indent`-> $name", $time ? strftime('%F %T', localtime $time) : '',
                ($description // 'no-description') =~ s/\n.*//sr;
            __SUB__->($name, "$indent ");
        }
    };
    $branch->('', '');
}

1;
