package StandIn::GuestFiles;

# Writes the files that Proxmox writes into a Debian container before each start.
use v5.36;
use StandIn::ConfigText 'properties';
use StandIn::Nic;
use StandIn::System qw(slurp spew);

sub stanza($name, $family, $address, $gateway) {
    return '' if !$address;
    return "iface $name $family $address\n" if $address !~ m{/};
    return "iface $name $family static\n\taddress $address\n" . ($gateway ? "\tgateway $gateway\n" : '');
}

sub interfaces($config) {
    return join "\n", "auto lo\niface lo inet loopback\n", map {
        my $nic = properties($config->{"net$_"});
        my $stanzas = stanza($nic->{name}, 'inet', $nic->@{qw(ip gw)}) . stanza($nic->{name}, 'inet6', $nic->@{qw(ip6 gw6)});
        $stanzas ? "auto $nic->{name}\n$stanzas" : ();
    } StandIn::Nic::indexes($config);
}

sub resolv_conf($config) {
    return slurp('/etc/resolv.conf') if !$config->{nameserver};
    return join '', map {"nameserver $_\n"} split /[ ,;]+/, $config->{nameserver};
}

sub put($root, $path, $text) {
    spew "$root$path", $text;
    chown((stat $root)[4, 5], "$root$path");
}

sub write_all($root, $config) {
    put $root, '/etc/hostname', ($config->{hostname} // 'localhost') . "\n";
    put $root, '/etc/network/interfaces', interfaces($config);
    put $root, '/etc/resolv.conf', resolv_conf($config) if !-e "$root/etc/.pve-ignore.resolv.conf";
}

1;
