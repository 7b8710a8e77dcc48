# shellcheck shell=bash disable=SC2034,SC2154,SC2016 # checks.sh has $out; the guest expands its own code
# Helpers for the scenarios that test `run`. Source this file after all.sh.

# begin OPTION...: starts a run of CT 101 in the background, and sets $runner and $copy when its command runs.
# The command writes $work/file, and waits for `finish`.
begin() {
    rm -f /root/said
    env --default-signal agentguard run 101 "$@" -- sh -c 'mkdir -p $0; echo hours >$0/file; echo ready
        until [ -e /go ]; do sleep 0.1; done' "${work:-/srv/work}" </dev/null >/root/said 2>&1 &
    runner=$!
    eventually "its command runs" grep -qsx ready /root/said
    copy=$(grep -oP 'has started in CT \K\d+' /root/said)
}

# ended STATUS: waits for the run to exit with STATUS, and stores its output in $out.
ended() {
    status=0
    wait "$runner" || status=$?
    out=$(cat /root/said)
    echo "$out"
    same "its status" $status "$1"
}

finish() {
    ok lxc-attach --name "$copy" -- /bin/touch /go
    ended "$1"
}

# last_run_is FILTER: asserts that the jq FILTER is true for the newest run.
last_run_is() { agentguard runs list --json | quietly jq --exit-status ".runs[-1] | $1"; }

no_run_is_active() {
    agentguard runs list --json | quietly jq --exit-status 'all(.runs[]; .state | IN("preparing", "running", "finishing") | not)'
}

# holds_work VMID [PATH]: asserts that the file written by the command can be copied out of the
# container.
holds_work() {
    ok agentguard cp "$1:${2:-/srv/work}/file" /root/saved
    same "the work in CT $1" "$(cat /root/saved)" hours
    rm /root/saved
}
