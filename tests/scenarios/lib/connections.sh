# shellcheck shell=bash
# Connections that stay open while the rules change. Source it after all.sh.

declare -A connection_input=() connection_pid=()
words_sent=0

# connect NAME HOST COMMAND...: runs a command on a host or a container's network,
# which sends its input to a far end that echoes it.
connect() {
    local input
    echo "\$ ${*:3} &  # $1, from $2"
    mkfifo "/tmp/$1.in"
    : >"/tmp/$1.out"
    run_on "${@:2}" <"/tmp/$1.in" >>"/tmp/$1.out" 2>&1 &
    connection_pid[$1]=$!
    exec {input}>"/tmp/$1.in"
    connection_input[$1]=$input
    carries "$1"
}

# say_over NAME LINE. In a subshell, which SIGPIPE may end.
say_over() { (echo "$2" >&"${connection_input[$1]}") || true; }

has_said() { grep -qE -- "$2" "/tmp/$1.out"; }

carries() {
    say_over "$1" "echo word-$((++words_sent))"
    eventually "the connection $1 carries data both ways" has_said "$1" "word-$words_sent\$"
}

# A connection that closed by itself would prove nothing, and the rules only drop.
is_cut() {
    say_over "$1" "echo word-$((++words_sent))"
    sleep 1.5
    holds "the connection $1 is silent" not has_said "$1" "word-$words_sent\$"
    holds "the connection $1 is still trying" test -d "/proc/${connection_pid[$1]}"
}
