package StandIn::Arguments;

use v5.36;

# Splits a command line into positional arguments and options. As in Proxmox, an option may have one
# dash or two, and its value defaults to 1.
sub parse(@arguments) {
    my (@words, %options);
    while (defined(my $argument = shift @arguments)) {
        if ($argument eq '--') {
            push @words, splice @arguments;
        } elsif (my ($key, $value) = $argument =~ /^--?([a-z][\w-]*)(?:=(.*))?\z/s) {
            $options{$key} = $value // (@arguments && $arguments[0] !~ /^--?[a-z]/ ? shift @arguments : 1);
        } else {
            push @words, $argument;
        }
    }
    return \@words, %options;
}

1;
