# shellcheck shell=sh
# Runs as root in the guest, and exits once systemd or OpenRC has started the enabled services.
# Any other init is assumed to have finished.

is_booting() {
    # Early in the boot, systemd has not created its directory yet.
    if [ -d /run/systemd/system ] || readlink /proc/1/exe | grep -q '/systemd$'; then
        command -v systemctl || return 1
        case $(systemctl is-system-running) in running | degraded | maintenance | stopping) return 1 ;; esac
    elif [ -d /run/openrc ] || grep -q '^[^#]*/openrc ' /etc/inittab; then
        case $(cat /run/openrc/softlevel) in '' | sysinit | boot) ;; *) [ -d /run/openrc/rc.starting ] ;; esac
    else
        return 1
    fi
}

while is_booting; do sleep 0.1; done
exit 0
