# shellcheck shell=sh
# Fails unless apt, npm and pip can each reach their repository. Runs as root, and leaves no cache.
# The argument is the name of an npm package.
cache=$(mktemp -d) || exit
trap 'rm -rf "$cache"' EXIT

check() {
    "$@" >"$cache/output" 2>&1 && return
    grep . "$cache/output" | tail -n 4
    echo "$1 cannot reach its repository"
    exit 1
}

check apt-get update --quiet --error-on=any
check apt-get clean
check npm view --cache "$cache/npm" --fetch-retries 0 --no-update-notifier "$1" name
if command -v pip3 >/dev/null; then
    check pip3 download --no-cache-dir --disable-pip-version-check --retries 1 --no-deps --dest "$cache" pip
fi
