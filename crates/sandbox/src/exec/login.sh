# shellcheck shell=sh
# Runs as root in the guest, with the arguments USER DIRECTORY [COMMAND...].
# The caller defines `export_given`, which exports the admin's variables.
# Executes the command in USER's login environment. An empty USER means `agent` if that user exists,
# and root otherwise.
user=$1 directory=$2
shift 2

fail() {
    echo "agentguard: $1" >&2
    exit 125
}

find_user() {
    while IFS=: read -r USER _ uid gid _ HOME SHELL; do
        if [ "$USER" = "$1" ] || [ "$uid" = "$1" ]; then return 0; fi
    done </etc/passwd
    return 1
}

find_user "${user:-agent}" || { [ -z "$user" ] && find_user 0; } || fail "the container has no user $user"
export USER HOME SHELL="${SHELL:-/bin/sh}" LOGNAME="$USER"
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

for file in /etc/default/locale /etc/environment; do
    [ -r $file ] || continue
    while IFS='=' read -r name value || [ -n "$name" ]; do
        name=${name#export }
        case $name in '' | [0-9]* | *[!A-Za-z0-9_]* | user | uid | gid | directory) continue ;; esac
        value=${value#[\"\']}
        export "$name=${value%[\"\']}"
    done <$file
done

if [ -n "$directory" ]; then
    cd "$directory" 2>/dev/null || fail "the container has no directory $directory"
else
    cd "$HOME" 2>/dev/null || cd / || exit 125
fi

# Other shells use a different syntax.
case $SHELL in */bash | */zsh) reads_profile=$SHELL ;; *) reads_profile=/bin/sh ;; esac
if [ $# = 0 ]; then
    set -- "$SHELL" -l
else
    # shellcheck disable=SC2016 # the login shell expands it
    set -- "$reads_profile" -l -c 'exec "$@"' agentguard "$@"
fi

if [ "$uid" != 0 ]; then
    setpriv --version >/dev/null 2>&1 || fail "the container lacks setpriv from util-linux; install it, or use --user root"
    # Let the user open /dev/stdout and the terminal.
    chown -f "$uid" /proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2
    set -- "$(command -v setpriv)" --reuid "$uid" --regid "$gid" --init-groups "$@"
fi
export_given
exec "$@"
