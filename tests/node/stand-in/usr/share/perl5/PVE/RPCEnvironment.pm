package PVE::RPCEnvironment;

# A stand-in, not Proxmox's code.
use v5.36;

our $ready;

sub setup_default_cli_env($class) {
    die "please run as root\n" if $> != 0;
    $ready = 1;
}

1;
