package StandIn::ConfigText;

# Parses and formats /etc/pve/lxc/VMID.conf and the property lists in it.
use v5.36;
use Exporter 'import';

our @EXPORT_OK = qw(properties property_text is_on);

sub is_on($value) { return ($value // '') =~ /^(1|on|yes|true)$/i }

sub properties($text, $default_key = 'volume') {
    return { map { /=/ ? split(/=/, $_, 2) : ($default_key, $_) } split /,/, $text // '' };
}

# The volume or the name comes first, followed by the other properties in sorted order.
sub property_text($properties) {
    my %rest = %$properties;
    my @lead = (delete $rest{volume} // (), map {"name=$_"} delete $rest{name} // ());
    return join ',', @lead, map {"$_=$rest{$_}"} sort keys %rest;
}

sub parse($vmid, $text) {
    my $config = { snapshots => {}, pending => {} };
    my $section = $config;
    for (grep {/\S/} split /\n/, $text) {
        if (/^\[pve:pending\]\s*$/i) {
            $section = $config->{pending} = {};
        } elsif (/^\[([a-z][\w-]+)\]\s*$/ai) {
            $section = $config->{snapshots}{$1} = {};
        } elsif (/^#(.*)/) {
            $section->{description} .= ($1 =~ s/%([[:xdigit:]]{2})/chr hex $1/ger) . "\n";
        } elsif (/^(lxc\.[a-z0-9_.-]+)(?::|\s*=)\s*(.*?)\s*$/) {
            push $section->{lxc}->@*, [$1, $2];
        } elsif (/^([a-z][a-z_]*\d*):\s*(\S.*?)\s*$/) {
            $section->{$1} = $2;
        } else {
            warn "vm $vmid - unable to parse config: $_\n";
        }
    }
    return $config;
}

sub escape($text) { return $text =~ s/([^ -~]|[:%])/sprintf '%%%02X', ord $1/ger }

sub settings($section) {
    my @keys = grep { !/^(description|lxc|pending|snapshots)$/ } sort keys %$section;
    return join '', map {"$_->[0]: $_->[1]\n"} (map { [$_, $section->{$_}] } @keys), ($section->{lxc} // [])->@*;
}

sub section($section) {
    return join('', map { '#' . escape($_) . "\n" } split /\n/, $section->{description} // '') . settings($section);
}

sub render($config) {
    my $text = section($config);
    $text .= "\n[pve:pending]\n" . section($config->{pending}) if keys $config->{pending}->%*;
    $text .= "\n[$_]\n" . section($config->{snapshots}{$_}) for sort keys $config->{snapshots}->%*;
    return $text;
}

1;
