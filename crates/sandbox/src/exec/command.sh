# shellcheck shell=sh disable=SC2154 # the caller sets agentguard_reads_profile
# Runs as the command's user in the guest, with the arguments NAMES [COMMAND...].
# NAMES lists the variables that came from /etc/environment. The caller defines `export_given`, which
# exports the admin's variables, `unset_carriers`, and `agentguard_reads_profile`.
agentguard_names=$1
shift

# Prints shell code that recreates the environment of a login shell. The profile runs in another
# process and without the command's streams, so it cannot print, consume input, change the directory
# or exit on the command's behalf. If the profile exits, this prints nothing.
login_environment() {
    # Other shells use a different syntax.
    case $SHELL in */bash | */zsh) shell=$SHELL ;; *) shell=/bin/sh ;; esac
    # shellcheck disable=SC2016 # the inner shells expand it
    {
        "$shell" -l -c '[ ! -r /etc/agentguard-proxy/combine.sh ] || . /etc/agentguard-proxy/combine.sh
            exec /bin/sh -c "export -p; echo umask \$(umask); echo ulimit -S -n \$(ulimit -S -n)" >&7' 7>&1 >/dev/null
        echo "# end of the environment $$"
    } </dev/null 2>/dev/null | {
        # Stop at the marker, because a daemon that the profile started may keep the pipe open.
        while IFS= read -r line && [ "$line" != "# end of the environment $$" ]; do printf '%s\n' "$line"; done
    }
}

export_given
if [ $# = 0 ] && [ -t 0 ]; then
    set -- "$SHELL" -l
elif $agentguard_reads_profile; then
    [ $# != 0 ] || set -- "$SHELL"
    agentguard_directory=$PWD
    agentguard_environment=$(login_environment)
    if [ -n "$agentguard_environment" ]; then
        # The profile may have unset some of these.
        # shellcheck disable=SC2086 # it is a list of names
        command unset $agentguard_names 2>/dev/null
        command eval "$agentguard_environment" 2>/dev/null
        PWD=$agentguard_directory
        export_given
    fi
fi
unset OLDPWD
unset_carriers
exec "$@"
