# shellcheck shell=bash
# Helpers for connections that stay open while the rules change. Source this file after all.sh.

declare -A connection_input=() connection_pid=()
words_sent=0

# connect NAME HOST COMMAND...: runs a command in the network namespace of a host or a container.
# The command must send its input to a peer that echoes it.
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

# say_over NAME LINE: sends a line over the connection. The subshell protects the scenario from
# SIGPIPE.
say_over() { (echo "$2" >&"${connection_input[$1]}") || true; }

has_said() { grep -qE -- "$2" "/tmp/$1.out"; }

carries() {
    say_over "$1" "echo word-$((++words_sent))"
    eventually "the connection $1 carries data both ways" has_said "$1" "word-$words_sent\$"
}

# Asserts that each connection is open but carries no data. The rules only drop packets, so a
# connection that has closed would prove nothing.
is_cut() {
    local name word=word-$((++words_sent))
    for name; do say_over "$name" "echo $word"; done
    sleep 1.5
    for name; do
        holds "the connection $name is silent" not has_said "$name" "$word\$"
        holds "the connection $name is still trying" test -d "/proc/${connection_pid[$name]}"
    done
}
