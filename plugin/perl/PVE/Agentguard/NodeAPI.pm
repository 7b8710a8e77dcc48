package PVE::Agentguard::NodeAPI;

# The routes below /nodes/{node}/agentguard.

use v5.36;

use PVE::Agentguard::Command;
use PVE::JSONSchema qw(get_standard_option);
use PVE::RPCEnvironment;

use base qw(PVE::RESTHandler);

my %common = (
    method => 'GET',
    protected => 1,
    proxyto => 'node',
    parameters => { additionalProperties => 0, properties => { node => get_standard_option('pve-node') } },
);

__PACKAGE__->register_method({
    %common,
    name => 'list',
    path => '',
    description => "List this node's guarded containers.",
    permissions => { user => 'all', description => 'Only lists containers on which you have VM.Audit.' },
    returns => { type => 'array', items => { type => 'object' } },
    code => sub ($param) {
        my $rpcenv = PVE::RPCEnvironment::get();
        my $user = $rpcenv->get_user();
        my $containers = PVE::Agentguard::Command::view('list');
        # The VMID is copied, because using it as a string would make it one in the response.
        my $is_visible = sub ($vmid) { $rpcenv->check($user, "/vms/$vmid", ['VM.Audit'], 1) };
        return [grep { $is_visible->($_->{vmid}) } @$containers];
    },
});

__PACKAGE__->register_method({
    %common,
    name => 'doctor',
    path => 'doctor',
    description => 'Check the node and its guarded containers for problems.',
    permissions => { check => ['perm', '/', ['Sys.Modify']] },
    returns => { type => 'object' },
    code => sub ($param) { return PVE::Agentguard::Command::slow_read('doctor') },
});

1;
