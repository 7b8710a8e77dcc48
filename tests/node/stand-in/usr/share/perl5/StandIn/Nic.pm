package StandIn::Nic;

# Handles a container's netN settings and the node's end of each veth.
use v5.36;
use StandIn::ConfigText qw(is_on properties property_text);
use StandIn::System 'run';

sub indexes($config) { return sort { $a <=> $b } map {/^net(\d+)$/} keys %$config }

sub complete($text) {
    my $nic = properties($text);
    die "net: name: property is missing and it is not optional\n" if !$nic->{name};
    $nic->{hwaddr} //= sprintf 'BC:24:11:%02X:%02X:%02X', map { rand 256 } 1 .. 3;
    return property_text({ %$nic, type => 'veth' });
}

sub exists_link($name) { return -e "/sys/class/net/$name" }

sub ip_link(@arguments) { run 'ip', 'link', @arguments }

sub plug($vmid, $n, $nic) {
    my ($veth, $bridge) = ("veth${vmid}i$n", $nic->{bridge} // die "missing bridge configuration\n");
    die "bridge '$bridge' does not exist\n" if !exists_link($bridge);
    die "the stand-in has no VLANs\n" if $nic->{tag} || $nic->{trunks};
    unplug($vmid, $n);
    return ip_link('set', $veth, 'down') if is_on($nic->{link_down});

    my @links = ($veth);
    if (is_on($nic->{firewall})) {
        push @links, my ($fwbr, $fwln, $fwpr) = ("fwbr${vmid}i$n", "fwln${vmid}i$n", "fwpr${vmid}p$n");
        ip_link 'add', $fwbr, qw(type bridge);
        ip_link 'add', $fwln, 'master', $fwbr, qw(type veth peer name), $fwpr;
        ip_link 'set', $fwpr, 'master', $bridge;
        $bridge = $fwbr;
    }
    run qw(sysctl --quiet --write), map {"net.ipv6.conf.$_.disable_ipv6=1"} @links;
    ip_link 'set', $veth, 'master', $bridge;
    ip_link 'set', $_, 'up' for @links;
}

sub unplug($vmid, $n) {
    ip_link 'delete', $_ for grep { exists_link($_) } "fwln${vmid}i$n", "fwbr${vmid}i$n";
}

sub remove($vmid, $n) {
    # The kernel may be deleting the veth concurrently, along with the container's namespace.
    system "ip link delete veth${vmid}i$n 2>/dev/null" if exists_link("veth${vmid}i$n");
    unplug($vmid, $n);
}

# As on Proxmox, no hook runs for this change.
sub hotplug($vmid, $pid, $n, $old, $new) {
    my $veth = "veth${vmid}i$n";
    my @ip_inside = ('nsenter', '--target', $pid, '--net', 'ip');
    my $changed = sub (@keys) { grep { ($old->{$_} // '') ne ($new->{$_} // '') } @keys };

    my $fresh = $changed->(qw(hwaddr name));
    if ($fresh) {
        remove($vmid, $n);
        ip_link 'add', $veth, qw(type veth peer name), "${veth}p", 'address', $new->{hwaddr};
        plug($vmid, $n, $new);
        ip_link 'set', "${veth}p", 'netns', $pid, 'name', $new->{name};
        run @ip_inside, qw(link set), $new->{name}, 'up';
    } elsif ($changed->(qw(bridge firewall link_down))) {
        plug($vmid, $n, $new);
    }

    return if !$fresh && !$changed->(qw(ip gw));
    run @ip_inside, qw(-4 address flush dev), $new->{name};
    run @ip_inside, qw(address add), $new->{ip}, 'dev', $new->{name} if ($new->{ip} // '') =~ m{/};
    run @ip_inside, qw(route replace default via), $new->{gw}, 'dev', $new->{name} if $new->{gw};
}

1;
