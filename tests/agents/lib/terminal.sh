# shellcheck shell=bash
# Runs an interactive program on a terminal of the node, and reads its screen.

tmux() { /opt/data/tmux/ld.so --library-path /opt/data/tmux/lib /opt/data/tmux/tmux -u -f /dev/null "$@"; }

# open_terminal COMMAND...: the screen stays readable after the command ends.
open_terminal() {
    echo "\$ $* (on a terminal)"
    tmux set -g remain-on-exit on \; set -g default-terminal xterm-256color \; set -g exit-empty off \; new-session -d -s test -x 160 -y 50 "$@"
}

close_terminal() { tmux kill-session -t test; }

screen() { tmux capture-pane -p -J -t test; }

screen_shows() { grep -qE -- "$1" <<<"$(screen)"; }

# await_screen REGEX: waits until the screen matches, and prints it. Returns 1 after a minute, or if the program ends.
await_screen() {
    local deadline=$((SECONDS + 60))
    until screen_shows "$1" || screen_shows '^Pane is dead' || [ $SECONDS -ge $deadline ]; do sleep 0.2; done
    screen | sed -n 's/\s*$//; /./s/^/  | /p'
    screen_shows "$1"
}

# type_line TEXT: types the text, and presses Enter once it appears. An Enter that arrives together with the text
# would count as part of a paste.
type_line() {
    tmux send-keys -t test -l "$1"
    await_screen "${1//[^[:alnum:] ]/.}" >/dev/null || true
    sleep 0.5
    tmux send-keys -t test Enter
}
