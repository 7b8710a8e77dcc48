package PVE::LXC;

# A stand-in, not Proxmox's code: loads what the real module would bring along.
use v5.36;
use PVE::Cluster;
use PVE::GuestHelpers;
use PVE::LXC::Config;
use PVE::RPCEnvironment;
use StandIn::Snapshot;

1;
