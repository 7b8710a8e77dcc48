#!/bin/bash
# Tests the environment, standard streams, signals, exit status and terminal of `exec`.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

create 101 --net0 name=eth0,bridge=vmbr0,ip=dhcp
exits 125 agentguard exec 101 -- true
says 'not guarded'
guard 101
# Proxmox adds this line to LXC's config by itself.
[ "$NODE_KIND" = proxmox ] || echo 'lxc.environment = TERM=linux' >/usr/share/lxc/config/common.conf.d/02-term.conf
exits 125 agentguard exec ct101 -- true
says 'not running.*pct start 101'
exits 125 agentguard exec nonesuch -- true
exits 125 agentguard exec --nonesuch

step "exec waits for the network after a start"
ok pct start 101
ok agentguard exec ct101 -- curl -sS http://198.51.100.10/
says 'hello from internet'

step "The command gets a login environment, and no variables from the node"
in_guest 101 'chmod a+rx /; echo agent:x:1000:1000::/home/agent:/bin/bash >>/etc/passwd; echo extra:x:77:agent >>/etc/group
    mkdir -p /home/agent; echo "export FROM_PROFILE=1" >/home/agent/.profile; chown -R 1000 /home/agent
    printf "# a comment\nFROM_FILE=\"two words\"\nKEY=file" >/etc/environment'
ok env NODES=1 KEY="it's \$secret" agentguard exec 101 --env KEY --env LD_PRELOAD=/nonesuch -- sh -c 'id; pwd; env'
says 'uid=1000' 'groups=.*77' '^/home/agent$' '^FROM_PROFILE=1' '^FROM_FILE=two words$' '^PATH=.*/usr/local/bin' "^KEY=it's .secret$"
omits '^NODES|AGENTGUARD'
exits 125 agentguard exec 101 --env UNSET -- true
exits 125 agentguard exec 101 --user nonesuch -- true
says 'no user nonesuch'
ok agentguard exec 101 -u root -w /etc pwd
same "its directory" "$out" /etc

step "A profile changes only the command's variables and limits"
profile() { ok sh -c 'echo "$0" | agentguard exec 101 -u root -- tee /home/agent/.profile' "$1"; }
profile 'echo banner; echo warning >&2; read -r answer; cd /tmp; set -- other; sleep 1000 &
    PATH=$HOME/.nvm/bin:$PATH; export KEY=profile LINES_2="one
two"; unset FROM_FILE; umask 027'
ok sh -c 'echo input | agentguard exec 101 -w /etc --env KEY=given -- \
    sh -c "cat; pwd; umask; echo \$PWD \${PATH%%:*} \$KEY \$LINES_2 \${FROM_FILE-unset}"'
same "its output" "$out" $'input\n/etc\n0027\n/etc /home/agent/.nvm/bin given one two unset'
ok sh -c 'echo pwd | agentguard exec 101'
same "the output of a piped script" "$out" /home/agent
for ending in 'exit 0' 'exec bash' 'if'; do
    profile "$ending"
    exits 3 agentguard exec 101 -- sh -c 'echo $FROM_FILE; exit 3'
    same "its output after '$ending' in the profile" "$out" 'two words'
done
profile ''

step "TERM is the caller's, or one that the guest knows"
in_guest 101 'mkdir -p /usr/share/terminfo/x /etc/terminfo/t; touch /usr/share/terminfo/x/xterm-256color /etc/terminfo/t/tmux'
for pair in tmux:tmux xterm-kitty:xterm-256color :dumb; do
    ok env "TERM=${pair%:*}" script --quiet --return --command 'agentguard exec 101 -- sh -c "echo type=\$TERM."' /dev/null
    says "type=${pair#*:}\."
done
ok env TERM=xterm-kitty agentguard exec 101 --env TERM -- sh -c 'echo $TERM'
same "TERM from --env" "$out" xterm-kitty

step "Arguments, streams and the exit status are passed unchanged"
ok agentguard exec 101 -- printf '[%s]' 'a b' '' '$HOME' --json "it's"
same "its words" "$out" "[a b][][\$HOME][--json][it's]"
head -c 20M /dev/urandom >/root/data
ok sh -c 'agentguard exec 101 -- cat </root/data >/root/back'
holds "20 MiB came back whole" cmp /root/data /root/back
same "the owner of the admin's files" "$(stat -c %u:%a /root/data /root/back | sort -u)" 0:644
ok sh -c 'agentguard exec 101 -- sh -c "echo out; echo err >/dev/stderr" 2>&1 >/dev/null'
same "standard error" "$out" err
exits 42 agentguard exec 101 -- sh -c 'exit 42'
exits 127 agentguard exec 101 -- nonesuch
exits 139 agentguard exec 101 -- sh -c 'kill -SEGV $$'
ok agentguard exec 101 -- sh -c 'sleep 1000 & echo left running'
ok sh -c 'agentguard exec 101 -- yes | head -1'

step "Signals reach the command"
for signal in TERM INT HUP; do
    env --default-signal agentguard exec 101 -- sh -c "trap 'exit 7' $signal; echo ready; while :; do sleep 0.1; done" >/root/said &
    eventually "it is ready" grep -q ready /root/said
    kill -$signal $!
    status=0
    wait $! || status=$?
    same "its status after SIG$signal" $status 7
    rm /root/said
done

step "SIGHUP is not forwarded under nohup"
nohup agentguard exec 101 -- sh -c 'trap "exit 7" HUP; echo ready; sleep 1' >/root/said &
eventually "it is ready" grep -q ready /root/said
kill -HUP $!
holds "it runs to its end" wait $!

step "The command never has access to the admin's terminal"
on_terminal() { ok script --quiet --return --command "$1" /dev/null; }
on_terminal 'stat -L -c "node %d:%i" /proc/self/fd/0; agentguard exec 101 -- sh -c "tty; stat -L -c \"guest %d:%i\" /proc/self/fd/0"'
says '^/dev/pts/'
holds "the two terminals differ" test "$(grep -oP 'node \K[\d:]+' <<<"$out")" != "$(grep -oP 'guest \K[\d:]+' <<<"$out")"
on_terminal 'pct exec 101 -- sh -c "true </dev/tty && echo opened" </dev/null 2>&1 | cat'
on_terminal 'agentguard exec 101 -- sh -c "true </dev/tty && echo opened" </dev/null 2>&1 | cat'
says '/dev/tty'
omits opened
on_terminal 'bash -mc "agentguard exec 101 -- sh -c \"cat; echo no input\" & wait %1"'
says 'no input$|no input.$'
omits stopped
ok sh -c 'echo "echo \$0 of \$USER" | agentguard exec 101'
says 'bash of agent'

step "A quarantine ends the command"
rm /root/said
agentguard exec 101 -- sh -c 'echo ready; sleep 1000' >/root/said 2>&1 &
eventually "it is ready" grep -q ready /root/said
ok agentguard quarantine 101
status=0
wait $! || status=$?
same "its status" $status 125
exits 125 agentguard exec 101 -- true
says quarantined
