#!/bin/bash
# Tests `cp`, including with a guest that has malicious files.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

sandbox 101
take_stock
cd /root
mkdir -p app/src app/empty
echo code >app/src/main
printf x >$'app/caf\xe9 two\nlines'
ln -s src/main app/link
chmod 755 app/src/main

step "A tree is copied in and out unchanged"
in_guest 101 'echo agent:x:1000:1001::/:/bin/bash >>/etc/passwd'
ok agentguard cp app ct101:/srv/app
in_guest 101 'stat -c "%u:%g %a" /srv/app/src/main'
says '^1000:1001 755$'
ok agentguard cp 101:/srv/app back --json
json '.ok and .entries == 6'
holds "it is the same" diff --recursive --no-dereference app back
ok agentguard cp 101:/srv/app back
ok agentguard cp 101:/srv/app/. content
holds "as with cp, it goes into a directory that exists" test -f back/app/src/main -a -f content/src/main

step "A file is restored from a snapshot without a rollback"
in_guest 101 'chmod 4750 /srv/app/src/main'
new_base 101
take_stock
in_guest 101 'rm -r /srv/app/src; echo new >/srv/app/new'
ok agentguard cp 101@base:/srv/app/src 101:/srv/app/src
in_guest 101 'cat /srv/app/src/main /srv/app/new; stat -c "%u %a" /srv/app/src/main'
says code new '^1000 4750$'
in_guest 101 'ln -sf /srv/app/new /srv/app/src/main'
ok agentguard cp 101@base:/srv/app/src/main 101:/srv/app/src/main
in_guest 101 'test ! -L /srv/app/src/main; grep -x new /srv/app/new'

step "Concurrent copies into one directory do not interfere"
in_guest 101 'for n in 1 2 3 4; do head -c 30000000 /dev/zero | tr "\0" $n >/srv/$n; done'
copiers=()
for n in 1 2 3 4; do
    agentguard cp 101:/srv/$n $n &
    copiers+=($!)
done
for copier in "${copiers[@]}"; do holds "a copy succeeds" wait "$copier"; done
same "their contents" "$(head --quiet --bytes 1 1 2 3 4)" 1234

step "Invalid arguments"
one_line 'one side must be in a container' agentguard cp app other
one_line 'must start with /' agentguard cp 101:srv here
one_line 'cannot read /nonesuch' agentguard cp 101:/nonesuch here
one_line 'cannot read nonesuch' agentguard cp nonesuch 101:/srv
one_line 'no snapshot .old.; it has agentguard-base' agentguard cp 101@old:/etc here
one_line 'snapshot cannot be written' agentguard cp app 101@base:/srv
holds "nothing was made" test ! -e here

step "Symbolic links in the guest never resolve to the node's files"
echo "the node's" >/etc/only-on-node
in_guest 101 'mkdir /evil /srv/target; cd /evil; ln -s /etc/only-on-node absolute; ln -s ../../../../../../etc up; ln -s /etc /srv/target/app'
one_line 'cannot read' agentguard cp 101:/evil/absolute stolen
one_line 'cannot read' agentguard cp 101@base:/../../../../../../etc/only-on-node stolen
one_line 'cannot read' agentguard cp 101:/proc/self/root/etc/only-on-node stolen
ok agentguard cp app/src/main 101:/evil/up/planted
holds "it went to the guest's /etc" test ! -e /etc/planted -a -e "/proc/$(init_of 101)/root/etc/planted"
one_line 'exists, and is not a directory' agentguard cp app 101:/srv/target

step "Copied files gain no privileges, and cannot make git run commands"
in_guest 101 'cd /evil; cp /usr/bin/dash suid; chmod 6777 suid; ln suid hard; mkfifo pipe; touch "$(printf "\033[2Jname")"; ln -s / "$(printf "\033[2Jlink")"
    mkdir -p .git/hooks; echo ref >.git/HEAD; echo evil >.git/config; echo evil >.git/hooks/pre-commit
    mkdir sub; echo gitdir: ../../app/.git >sub/.git'
ok agentguard cp 101:/evil evil
says 'absolute was left out' 'up was left out' 'pipe was left out' 'config was renamed to config.from-guest' 'u\{1b\}\[2Jlink'
omits $'\033'
same "the program" "$(stat -c '%u %a %h' evil/suid)" '0 755 1'
same "links, pipes and git's orders" "$(find evil -type l -o -type p -o -name config -o -name hooks -o -name .git -type f)" ''

step "A repository cannot be assembled from two separate copies"
in_guest 101 'mkdir -p /half/x; echo ref >/half/x/HEAD'
ok agentguard cp 101:/half/. halves
in_guest 101 'mv /half/x/HEAD /half/x/config'
ok agentguard cp 101:/half/. halves
same "the directory" "$(echo halves/x/*)" 'halves/x/HEAD halves/x/config.from-guest'
ok agentguard cp 101:/half/. reversed
in_guest 101 'mv /half/x/config /half/x/HEAD'
one_line 'git could use to run commands' agentguard cp 101:/half/. reversed

step "A device file on the node is not replaced"
mknod sink c 1 3
one_line 'a device or a pipe' agentguard cp 101:/etc/passwd sink
holds "it is still there" test -c sink

step "A link that is already at the destination is not followed"
mkdir trap
ln -s /etc/only-on-node trap/suid
ok agentguard cp 101:/evil/. trap
same "the node's file" "$(cat /etc/only-on-node)" "the node's"

step "A copy that exceeds a limit is refused before anything is written"
in_guest 101 'mkdir /sparse /many; truncate -s 100G /sparse/file; cd /many; for n in $(seq 100); do : >$n; done
    mkdir /deep; cd /deep; for n in $(seq 300); do mkdir d; cd d; done'
one_line 'larger than' agentguard cp 101:/sparse big
one_line 'larger than 1 MiB' agentguard cp 101:/usr big --max-size 1M
one_line 'more than 200 directories deep' agentguard cp 101:/deep big
in_guest 101 'mount -t tmpfs -o nr_inodes=0 none /many; cd /many; mkdir a; cd a; seq 5100 | xargs touch; cd ..
    for n in $(seq 100); do mkdir $n; mount --bind a $n; done'
one_line 'more than 500000 files' agentguard cp 101:/many 101:/big
holds "nothing was made" test ! -e big
mkdir small
mount -t tmpfs -o size=8M none small
one_line 'less than 5%' agentguard cp 101:/many/a small

step "Ctrl-Z and fg in the middle of a copy"
agentguard cp 101:/many/a paused &
copier=$!
while kill -STOP $copier 2>/dev/null; do
    sleep 0.002
    kill -CONT $copier 2>/dev/null || true
    sleep 0.002
done
holds "the copy succeeds" wait $copier
same "its files" "$(find paused -type f | wc -l)" 5100

step "A quarantined or stopped container can be read but not written"
ok agentguard quarantine 101
ok agentguard cp 101:/srv/app/new frozen
one_line quarantined agentguard cp app 101:/srv
ok agentguard release 101
stop 101
take_stock
ok agentguard cp 101:/srv/app/new stopped
same "the files" "$(cat frozen stopped)" $'new\nnew'
one_line 'not running' agentguard cp app 101:/srv
nothing_is_left
