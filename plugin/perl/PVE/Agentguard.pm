package PVE::Agentguard;

# Adds agentguard's routes to the API, and its script to the web UI's page. Nothing on disk changes.

use v5.36;

use PVE::Agentguard::ContainerAPI;
use PVE::Agentguard::NodeAPI;

my $SCRIPT = '/usr/share/pve-manager/js/agentguard.js';

# Adds the script after Proxmox's own. Pages without that one, such as consoles, stay unchanged.
sub add_script($response) {
    my $modified = (stat $SCRIPT)[9] // return;
    my $tag = qq{<script type="text/javascript" src="/pve2/js/agentguard.js?ver=$modified"></script>};
    $response->content_ref->$* =~ s{/pvemanagerlib\.js[^>]*></script>\K}{\n    $tag};
    return;
}

sub install() {
    PVE::API2::LXC->register_method({
        subclass => 'PVE::Agentguard::ContainerAPI',
        path => '{vmid}/agentguard',
    });
    PVE::API2::Nodes::Nodeinfo->register_method({
        subclass => 'PVE::Agentguard::NodeAPI',
        path => 'agentguard',
    });

    # Only pveproxy serves the page.
    my $get_index = PVE::Service::pveproxy->can('get_index') // return;
    no warnings qw(once redefine);
    *PVE::Service::pveproxy::get_index = sub (@arguments) {
        my $response = $get_index->(@arguments);
        eval { add_script($response); 1 } or warn "cannot add agentguard's script: $@";
        return $response;
    };
    return;
}

1;
