# shellcheck shell=bash
# The common helpers. Every benchmark sources this file first, and uses the scenarios' checks to
# validate what it measures.

# shellcheck source=../scenarios/lib/all.sh
. "${BASH_SOURCE%/*}/../scenarios/lib/all.sh"
# shellcheck source=../scenarios/lib/service.sh
. "${BASH_SOURCE%/*}/../scenarios/lib/service.sh"

# sample SERIES: appends the numbers on standard input to the series.
sample() { cat >>"/tmp/series.$1"; }

# timed SERIES COMMAND...: appends the command's duration in milliseconds to the series.
timed() {
    local start=$EPOCHREALTIME
    "${@:2}" </dev/null >/tmp/timed 2>&1 || abort "${*:2}: $(cat /tmp/timed)"
    echo "$start $EPOCHREALTIME" | awk '{ print ($2 - $1) * 1000 }' | sample "$1"
}

# interleave ROUNDS FUNCTION VARIANT...: calls the function once per variant in each round, in a new
# order each time.
interleave() {
    local round variant
    for ((round = 0; round < $1; round++)); do
        for variant in $(shuf --echo "${@:3}"); do "$2" "$variant"; done
    done
}

median() { sort --general-numeric-sort "/tmp/series.$1" | awk '{ all[NR] = $1 } END { print (all[int((NR + 1) / 2)] + all[int(NR / 2) + 1]) / 2 }'; }

calculate() { awk "BEGIN { printf \"%.${2:-2}f\", $1 }"; }

# result WHAT FIGURE [TARGET]: prints a result. TARGET is a comparison, such as "<= 1.05". A missed
# target does not fail the benchmark.
result() {
    local verdict=''
    [ -z "${3:-}" ] || verdict="target $3: $(awk "BEGIN { print ($2 $3) ? \"met\" : \"MISSED\" }")"
    pass
    printf 'result: %-90s %9s  %s\n' "$1" "$2" "$verdict"
}

# ratio WHAT SERIES BASE-SERIES [TARGET]
ratio() {
    local own base
    own=$(median "$2") base=$(median "$3")
    result "$1 ($(calculate "$own" 1) / $(calculate "$base" 1))" "$(calculate "$own / $base")" "${4:-}"
}

# paired WHAT SERIES BASE-SERIES [TARGET]: prints the median of the per-round ratios, with its 95%
# confidence interval.
paired() {
    local interval
    paste "/tmp/series.$2" "/tmp/series.$3" | awk '{ print $1 / $2 }' | sort --general-numeric-sort >"/tmp/series.$2-paired"
    interval=$(awk '{ all[NR] = $1 } END { low = int(NR / 2 - 0.98 * sqrt(NR)); printf "%.2f to %.2f", all[low], all[NR + 1 - low] }' \
        "/tmp/series.$2-paired")
    result "$1 ($(calculate "$(median "$2")" 1) / $(calculate "$(median "$3")" 1); $interval)" "$(calculate "$(median "$2-paired")")" "${4:-}"
}
