# shellcheck shell=bash
# Runs commands and checks their results. An unexpected exit status aborts the scenario. After any
# other failed check the scenario continues, so that one run reports all failures.

checks=0 failures=0
out='' status=0
# shellcheck source=/dev/null
[ "$NODE_BOOT" = 1 ] || . /root/tally

step() { printf '\n== %s\n' "$*"; }

pass() { checks=$((checks + 1)); }

fail() {
    failures=$((failures + 1))
    echo "FAILED at ${BASH_SOURCE[-1]##*/}:${BASH_LINENO[-2]}: $*"
}

abort() {
    fail "$@"
    exit 1
}

# attempt COMMAND...: runs a program for up to $time_limit seconds, and prints its output. Sets $out and $status.
attempt() {
    local file
    file=$(mktemp)
    echo "\$ $*"
    status=0
    timeout --kill-after 5 "${time_limit:-240}" "$@" </dev/null >"$file" 2>&1 || status=$?
    out=$(tr -d '\0' <"$file")
    rm "$file"
    [ -z "$out" ] || cut -c1-400 <<<"$out" | sed -n '1,60s/^/  /p'
    # Status 101 is a Rust panic. The others mean a timeout, or that the program could not be run.
    case $status in "${expected:-}") ;; 101 | 124 | 125 | 126 | 127 | 137) abort "status $status from: $*" ;; esac
}

# exits STATUS COMMAND...
exits() {
    expected=$1 attempt "${@:2}"
    [ $status = "$1" ] || abort "status $status, not $1, from: ${*:2}"
    pass
}

ok() { exits 0 "$@"; }

fails() {
    attempt "$@"
    [ $status != 0 ] || abort "this should have failed: $*"
    pass
}

# says REGEX...: asserts that the last command's output matches each pattern, ignoring case.
says() {
    local pattern
    for pattern; do holds "the output says /$pattern/" grep -aqiE -- "$pattern" <<<"$out"; done
}

omits() { holds "the output does not say /$1/" not grep -aqiE -- "$1" <<<"$out"; }

# json FILTER: asserts that the last command's output is JSON for which the jq FILTER is true.
json() { holds "the JSON has $1" quietly jq --exit-status --null-input "input | $1" <<<"$out"; }

# holds CLAIM COMMAND...
holds() {
    if "${@:2}"; then pass; else fail "not true: $1"; fi
}

# same WHAT ACTUAL EXPECTED
same() {
    if [ "$2" = "$3" ]; then pass; else fail "$1: got '$2', expected '$3'"; fi
}

# eventually CLAIM COMMAND...
eventually() {
    local deadline=$((SECONDS + 40))
    until "${@:2}"; do
        [ $SECONDS -lt $deadline ] || abort "never became true: $1"
        sleep 0.1
    done
    pass
}

# Negates a command. Only status 1 counts as false, so that errors such as grep's status 2 do not
# pass.
not() {
    local answer=0
    "$@" || answer=$?
    [ $answer = 1 ]
}

quietly() { "$@" >/dev/null; }

# Reboots the node. The scenario then restarts from the top with NODE_BOOT incremented, and that run
# reports the result.
reboot_node() {
    declare -p checks failures >/root/tally
    trap - EXIT
    reboot-node
}

conclude() {
    local ending=$?
    ! journalctl --no-pager --identifier agentguard --output cat | grep 'lock order violation' ||
        fail "agentguard took its locks in the wrong order"
    if [ $ending != 0 ] && [ $failures = 0 ]; then
        echo "FAILED: status $ending from: $BASH_COMMAND"
    elif [ $checks = 0 ]; then
        echo "FAILED: the scenario checked nothing"
    elif [ $failures = 0 ]; then
        printf '\npassed: %s checks, %s s\n' $checks $SECONDS
        exit 0
    fi
    step "Recent agentguard messages in syslog"
    journalctl --no-pager --identifier agentguard --lines 20 --output cat
    exit 1
}
trap conclude EXIT
# Without this trap, `conclude` would see the status of the last command that finished.
trap 'exit 143' HUP INT TERM
