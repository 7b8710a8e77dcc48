# shellcheck shell=sh
# Installs the system packages that agents need. Runs as root in a new Debian or Ubuntu guest.
# The arguments are the oldest usable major version of Node.js, and the agent that requires it.
set -e
if ! command -v apt-get >/dev/null; then
    echo "--agent needs a Debian or Ubuntu template; for another, install the agent with --setup" >&2
    exit 1
fi
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet --error-on=any

if command -v node >/dev/null; then
    version=$(node --version)
else
    version=$(LC_ALL=C apt-cache policy nodejs | sed -n 's/^ *Candidate: \([0-9]*:\)\{0,1\}//p')
fi
major=${version#v}
major=${major%%[!0-9]*}
if [ -n "$major" ] && [ "$major" -lt "$1" ]; then
    echo "$2 needs Node.js $1 or later, but this template has Node.js $major; choose a newer --template" >&2
    exit 1
fi

packages='ca-certificates curl git python3-pip python3-venv sudo'
# Other builds of Node.js include npm, and conflict with the distribution's package.
command -v npm >/dev/null || packages="$packages npm"
# shellcheck disable=SC2086 # a list of words
apt-get install --yes --quiet --no-install-recommends --option DPkg::Lock::Timeout=300 $packages
apt-get clean
