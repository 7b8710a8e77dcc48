package Mock;

# A small HTTP/1.1 server for the mock hosts. nghttpx terminates TLS in front of it.
use v5.36;
use Exporter 'import';
use File::Temp;
use IO::Socket::IP;
use JSON::PP;

our @EXPORT = qw(serve reply reply_json reply_events reply_file);

sub read_bytes($client, $length) {
    my $data = '';
    read($client, $data, $length) == $length or exit;
    return $data;
}

sub read_body($client, $headers) {
    return read_bytes($client, $headers->{'content-length'} // 0) if !$headers->{'transfer-encoding'};
    my $body = '';
    while (my $length = hex((<$client> // exit) =~ s/\s+//r)) {
        $body .= read_bytes($client, $length);
        <$client>;
    }
    <$client>;
    return $body;
}

# The zstd program also reads gzip.
sub decompress($data) {
    local $SIG{CHLD} = 'DEFAULT';
    my $file = File::Temp->new;
    print $file $data;
    close $file;
    return scalar `zstd --decompress <$file`;
}

sub read_request($client) {
    my $head = do { local $/ = "\r\n\r\n"; <$client> } // return;
    my %headers = map { /^([^:]+): (.*)/ ? (lc $1, $2) : () } split /\r\n/, $head;
    my ($method, $target) = split ' ', $head;
    my $body = read_body($client, \%headers);
    $body = decompress($body) if $headers{'content-encoding'};
    my $path = $target =~ s/\?.*//r =~ s/%([[:xdigit:]]{2})/chr hex $1/ger;
    return { client => $client, method => $method, host => $headers{host} =~ s/:\d+$//r, path => $path, headers => \%headers, body => $body };
}

sub begin($request, $status, $type, $length) {
    $request->{status} = $status;
    print { $request->{client} } "HTTP/1.1 $status Mock\r\nContent-Type: $type\r\nContent-Length: $length\r\n\r\n";
    return $request->{method} ne 'HEAD';
}

sub reply($request, $status, $type, $body) {
    print { $request->{client} } $body if begin($request, $status, $type, length $body);
}

sub reply_json($request, $status, $value) { reply($request, $status, 'application/json', encode_json($value)) }

# Sends server-sent events. An event's `type`, if it has one, is also its name.
sub reply_events($request, @events) {
    reply($request, 200, 'text/event-stream', join '', map { ($_->{type} ? "event: $_->{type}\n" : '') . 'data: ' . encode_json($_) . "\n\n" } @events);
}

sub reply_file($request, $type, $path) {
    open(my $file, '<:raw', $path) or die "$path: $!\n";
    begin($request, 200, $type, -s $file) or return;
    while (read $file, my $data, 1 << 20) { print { $request->{client} } $data }
}

# Listens on a loopback port, and then passes each request to $handler in the background. Appends a line to $log for
# each request: the status, method, URL and credentials.
sub serve($port, $log, $handler) {
    my $listener = IO::Socket::IP->new(LocalHost => '127.0.0.1', LocalPort => $port, Listen => 512, ReuseAddr => 1) // die "$0: $@\n";
    exit if fork // die "$0: fork: $!\n";
    $SIG{CHLD} = 'IGNORE';
    while (1) {
        my $client = $listener->accept or next;
        next if fork // 1;
        while (my $request = read_request($client)) {
            $handler->($request);
            my @credentials = grep {defined} $request->{headers}->@{qw(authorization x-api-key x-goog-api-key)};
            open(my $file, '>>', $log) or die "$log: $!\n";
            say $file join ' ', $request->@{qw(status method)}, "$request->{host}$request->{path}", @credentials;
        }
        exit;
    }
}

1;
