#!/bin/bash
# Checks that the files copied into a run are returned intact.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

sandbox 101
cd /root
git config --global user.name a
git config --global user.email a@example.org
git config --global protocol.file.allow always

# Everything about a tree but its owners and times.
describe() { (cd "$1" && find . -printf '%p %y %m %l\n' | sort && find . -type f -exec sha256sum {} + | sort); }

step "Random trees and repositories are returned unchanged by a run that does nothing"
mkdir in
ok perl -e 'srand(shift); my @names = ("a", "b c", "HEAD", "config", "hooks", "\xe9\n", "n" x 120);
    my @parts = ("..", "../", "./", "/", "//", "a", "/srv/app/", "x" x 70); sub pick { $_[rand @_] }
    my @directories = "in";
    for (1 .. 600) {
        my ($path, $kind) = (pick(@directories) . "/" . pick(@names), rand);
        next if lstat $path or length $path > 1500;
        if ($kind < 0.3) { mkdir $path; chmod pick(0755, 0700, 02775), $path; push @directories, $path }
        elsif ($kind < 0.6) { symlink join("", map { pick(@parts) } 0 .. rand 4), $path }
        else { open(my $file, ">", $path) or die $!; print $file map { chr rand 256 } 1 .. rand 900; chmod pick(0644, 0664, 0400, 0777), $path }
    }' "${TREES_SEED:-1}"
ok sh -ec 'git init -q --object-format=sha256 lib; echo old >lib/code; git -C lib add .; git -C lib commit -qm lib
    git init -q --object-format=sha256 in/app; cd in/app; git submodule -q add ../../lib lib; git commit -qm app'
ok agentguard run 101 --copy in:/srv/app --out /srv/app:~/out -- true
omits note:
holds "the tree is large" test "$(find in | wc -l)" -gt 200
holds "it is the same" diff <(describe in) <(describe out)

step "The work is returned as a usable repository, with its original config"
ok agentguard run 101 --copy in/app:/srv/app --out /srv/app:worked -- sh -c 'echo new >lib/code
    printf "[core]\nfsmonitor = touch /root/hacked\n" | tee -a .git/config >>.git/modules/lib/config
    ln -s "$PWD/lib/code" absolute; ln -s lib/../lib dotted; for n in $(seq 30); do ln -s /etc/$n outside$n; done'
same "the notes on links that were left out" "$(grep -c 'outside.* was left out' <<<"$out")" 30
ok git -C worked status --short
says '^ M lib'
holds "git ran nothing of the guest's" test ! -e hacked
same "the new links" "$(cat worked/absolute) $(readlink worked/dotted)" 'new lib/../lib'

step "A worktree or a submodule is refused up front, with a fix that works"
changes_nothing exits 125 agentguard run 101 --copy in/app/lib:/srv/app -- true
ok sh -c "$(grep -o 'git clone.*' <<<"$out")"
ok agentguard run 101 --copy DIR:/srv/app -- test -f .git/HEAD

step "Files that exist only in the base are not returned"
ok agentguard cp lib 101:/srv/app
in_guest 101 'cd /srv/app; mkdir old; touch old/file deleted edited .git/refs/heads/stale'
new_base 101
ok agentguard run 101 --copy lib:/srv/app --out /srv/app:merged -- sh -c 'test -e deleted && echo new >edited'
says 'merged into' '/srv/app/old was left out' '/srv/app/deleted was left out'
same "the result" "$(echo merged/* merged/.git/refs/heads/*)" "merged/code merged/edited merged/$(cd lib && echo .git/refs/heads/*)"

step "cp reads and writes tar archives"
in_guest 101 'echo agent:x:1000:1000::/:/bin/sh >>/etc/passwd'
ln lib/code lib/hard
ok sh -c 'tar --create lib/code lib/hard | agentguard cp - 101:/srv/new'
in_guest 101 'stat -c %u /srv/new /srv/new/lib /srv/new/lib/hard | sort -u; chmod 4755 /srv/new/lib/code'
says '^1000$'
omits '^0$'
ok bash -o pipefail -c 'agentguard cp 101:/srv/new/lib - | tar --list --verbose'
says '^-rwxr-xr-x .* lib/code$'
one_line 'not a complete, uncompressed tar' sh -c 'tar --create --gzip lib | agentguard cp - 101:/srv/new'
one_line 'not a complete' agentguard cp - 101:/srv/new

step "A file that is rewritten during a copy is reported"
in_guest 101 'head -c 100000000 /dev/zero >/srv/database'
agentguard exec 101 --user root -- sh -c 'until [ -e /go ]; do printf x 1<>/srv/database; done' &
sleep 1
ok agentguard cp 101:/srv/database database
says 'changed while it was copied'
in_guest 101 'touch /go'

step "A saved patch applies byte for byte"
ok agentguard cp 101:/srv/app before
in_guest 101 'cd /srv/app; printf "a\r\nb" >code; printf "\0\377\033" >binary; rm deleted; chmod +x edited; ln -s code link; echo x >>.git/HEAD'
ok sh -c 'agentguard diff 101 --patch /srv/app >patch; cd before; git apply -p3 --whitespace=nowarn ../patch'
ok agentguard cp 101:/srv/app after
holds "the trees are the same" diff --recursive --no-dereference --exclude .git before after
holds "the mode came along" test -x before/edited
