package StandIn::LxcConfig;

# Generates /var/lib/lxc/VMID/config from a container's Proxmox config.
use v5.36;
use File::Path 'make_path';
use StandIn::ConfigText qw(is_on properties);
use StandIn::Nic;
use StandIn::System 'spew';

sub generate($vmid, $config) {
    my @raw = ($config->{lxc} // [])->@*;
    my $own_map = grep { $_->[0] eq 'lxc.idmap' } @raw;
    my $unprivileged = $own_map || is_on($config->{unprivileged});

    my @lines = (
        'lxc.cgroup.relative = 0',
        "lxc.cgroup.dir.monitor = lxc.monitor/$vmid",
        "lxc.cgroup.dir.container = lxc/$vmid",
        'lxc.cgroup.dir.container.inner = ns',
        'lxc.include = /usr/share/lxc/config/common.conf',
        $unprivileged ? ('lxc.include = /usr/share/lxc/config/userns.conf', 'lxc.mount.auto = sys:mixed') : (),
        $unprivileged && !$own_map ? map {"lxc.idmap = $_ 0 100000 65536"} qw(u g) : (),
        # AppArmor is not used, because a profile would have to be loaded into the host's kernel.
        'lxc.apparmor.profile = unconfined',
        'lxc.monitor.unshare = 1',
        'lxc.tty.max = 0',
        'lxc.uts.name = ' . ($config->{hostname} // "CT$vmid"),
        "lxc.rootfs.path = /var/lib/lxc/$vmid/rootfs",
    );
    for my $n (StandIn::Nic::indexes($config)) {
        my $nic = properties($config->{"net$n"});
        push @lines, map {"lxc.net.$n.$_"} 'type = veth', "veth.pair = veth${vmid}i$n", "name = $nic->{name}",
            ($nic->{hwaddr} ? "hwaddr = $nic->{hwaddr}" : ()), 'script.up = /usr/share/stand-in/lxc-net-up';
    }
    push @lines, map {"$_->[0] = $_->[1]"} @raw;

    make_path "/var/lib/lxc/$vmid/rootfs";
    spew "/var/lib/lxc/$vmid/config", join '', map {"$_\n"} @lines;
}

1;
