# shellcheck shell=sh
# Runs as root in the guest, with the arguments SCRIPT TERM USER DIRECTORY [COMMAND...].
# Sets up USER's environment, and then runs SCRIPT (command.sh) as that user. An empty USER means
# `agent` if that user exists, and root otherwise.
agentguard_script=$1 agentguard_term=$2 agentguard_names='' user=$3 directory=$4
shift 4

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

# Sets TERM to the first of the arguments for which the guest has a terminfo entry.
choose_terminal() {
    for TERM; do
        for database in "$HOME/.terminfo" /etc/terminfo /lib/terminfo /usr/lib/terminfo /usr/share/terminfo; do
            [ ! -f "$database/${TERM%"${TERM#?}"}/$TERM" ] || return 0
        done
    done
    TERM=$1
}

find_user "${user:-agent}" || { [ -z "$user" ] && find_user 0; } || fail "the container has no user $user"
export USER HOME SHELL="${SHELL:-/bin/sh}" LOGNAME="$USER"
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

for file in /etc/default/locale /etc/environment; do
    [ -r $file ] || continue
    while IFS='=' read -r name value || [ -n "$name" ]; do
        name=${name#export }
        case $name in '' | [0-9]* | *[!A-Za-z0-9_]* | user | uid | gid | directory | agentguard_*) continue ;; esac
        value=${value#[\"\']}
        agentguard_names="$agentguard_names $name"
        export "$name=${value%[\"\']}"
    done <$file
done

case $agentguard_term in
'' | dumb) TERM=dumb ;;
*) choose_terminal "$agentguard_term" xterm-256color xterm vt100 ;;
esac
export TERM

if [ -n "$directory" ]; then
    cd "$directory" 2>/dev/null || fail "the container has no directory $directory"
else
    cd "$HOME" 2>/dev/null || cd / || exit 125
fi

set -- /bin/sh -c "$agentguard_script" agentguard "$agentguard_names" "$@"
if [ "$uid" != 0 ]; then
    setpriv --version >/dev/null 2>&1 || fail "the container lacks setpriv from util-linux; install it, or use --user root"
    # Let the user open /dev/stdout and the terminal.
    chown -f "$uid" /proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2
    set -- "$(command -v setpriv)" --reuid "$uid" --regid "$gid" --init-groups "$@"
fi
exec "$@"
