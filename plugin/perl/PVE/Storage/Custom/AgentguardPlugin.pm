package PVE::Storage::Custom::AgentguardPlugin;

# Loads agentguard's API routes. Proxmox has no extension point for its API, but it loads every
# module in this directory. This one registers no storage type.
#
# Every user of PVE::Storage compiles this file, including pct, so it must stay minimal.

use strict;
use warnings;

use base qw(PVE::Storage::Plugin);

sub api { return PVE::Storage::APIVER() }

sub register { return }

# An INIT block runs once the whole API has been compiled. If a program loads PVE::Storage later,
# Perl skips the block with a warning of the category `void`.
no warnings 'void';

INIT {
    if ($INC{'PVE/API2.pm'}) {
        eval { require PVE::Agentguard; PVE::Agentguard::install(); 1 }
            or warn "cannot load the agentguard plugin: $@";
    }
}

1;
