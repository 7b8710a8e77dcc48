#!/bin/bash
# Tests `git agentguard` from the host `admin`, under dash and bash. GIT_SEED selects the random repository.
# slow: 50 s
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/laptop.sh
. "$(dirname "$0")/lib/laptop.sh"
# shellcheck source=lib/runs.sh
. "$(dirname "$0")/lib/runs.sh"

seed=${GIT_SEED:-1} randomize=/opt/tests/scenarios/lib/random-repository
run=("${laptop[@]}" git agentguard run box)
# Lists the files below dir*, with their content, executable bit and link target.
manifest='for f in dir*/* dir*/.n; do [ -e "$f" ] || [ -L "$f" ] || continue
    { echo "$f"; readlink "$f" || cat "$f"; [ -L "$f" ] || [ ! -x "$f" ] || echo x; } | sha256sum; done | sort | sha256sum'
users_state() { git status --porcelain --ignored && git symbolic-ref HEAD && git rev-parse HEAD && git ls-files --stage && sh -c "$manifest"; }
result_of() { echo /var/lib/agentguard/git-tasks/*/result; }

set_up_laptop
create 101 --hostname box --net0 name=eth0,bridge=vmbr0,ip=dhcp
guard 101
start 101
add_git 101
ok agentguard cp "$randomize" box:/usr/bin/
ok agentguard snapshot box --base --yes
git init --quiet /root/origin
cd /root/origin
printf '.env\n*.log\n' >.gitignore
$randomize "$seed" 40
git add --all && git commit --quiet --message first
git remote add origin https://made-up-token@git.example.org/app
git worktree add --quiet /root/app
cd /root/app
$randomize $((seed + 1)) 20
git add --all
$randomize $((seed + 2)) 20
echo private | tee .env >added.log
git add --force added.log
before=$(users_state) sent=$(sh -c "$manifest")

step "The working tree goes in, and the guest's tree comes back as a branch"
odd=$'it\'s "$HOME" `x` * \\ \xff\n\n'
task='echo "in $(eval "$1")"; test ! -e .env && test -z "$(git remote)" || exit 9
    printf %s "$2" >argument; cat >input; echo "$MADE_UP" >variable
    git add argument && git commit --quiet --message work argument
    random-repository $3 30; echo "out $(eval "$1")"
    git init --quiet nested && touch nested/file && git -C nested add file
    git -C nested -c user.name=a -c user.email=a@example.org commit --quiet --message nested && git add nested
    mkdir -p ~/.claude/projects && echo said >~/.claude/projects/talk; exit 7'
MADE_UP="a 'key'" exits 7 sh -c 'echo piped | "$@"' - "${run[@]}" --name fix --env MADE_UP -- sh -c "$task" - "$manifest" "$odd" $((seed + 3))
says "^in $sent" 'the result is the branch agent/fix'
omits 'discarded'
says 'the copy is kept, because the result lacks'
left=$(sed -n 's/^out //p' <<<"$out")
ok agentguard destroy 100 --yes
same "the user's tree, index and branch" "$(users_state)" "$before"
same "the commits" "$(git log --format='%an <%ae> %s' HEAD..agent/fix)" \
    "Pat O'Neil <pat@example.org> Add the changes that were left uncommitted"$'\n'"Pat O'Neil <pat@example.org> work"
git clone --quiet --branch agent/fix /root/origin /root/result
same "the branch's tree" "$(cd /root/result && sh -c "$manifest")" "$left"
holds "the argument is unchanged" cmp /root/result/argument <(printf %s "$odd")
same "the other files" "$(cd /root/result && cat input variable added.log nested/file)" $'piped\na \'key\'\nprivate'
same "what is left on the node" "$(find /var/lib/agentguard/git-tasks /run/*.env -type f ! -name task.json 2>/dev/null)" ''

step "A detached run with the same name continues the branch and the conversation"
LAPTOP_SHELL='bash'
first=$(git rev-parse agent/fix)
ok "${run[@]}" --name fix --detach -- sh -c 'cat ~/.claude/projects/talk input >continued'
eventually "the run has ended" no_run_is_active
exits 125 "${run[@]}" --name fix -- true
says 'first run: git agentguard fetch fix'

step "A hostile result changes no ref"
refs=$(git for-each-ref)
mv "$(result_of)" /root/good
place=$(dirname "$(grep -l '"number":2' /var/lib/agentguard/git-tasks/*/task.json)")/result
git init --quiet --bare /root/hostile
hostile() { git --git-dir /root/hostile "$@"; }
tree=$(printf '100644 blob %s\t.git\n' "$(echo x | hostile hash-object -w --stdin)" | hostile mktree)
commit=$(hostile commit-tree -m hostile "$tree")
{ printf '%-64s' "$commit" && hostile pack-objects --revs --stdout --quiet <<<"$commit"; } >"$place"
holds "git accepts the pack without object checks" eval 'tail --bytes +65 "$place" | git -C /root/result index-pack --stdin'
exits 125 "${laptop[@]}" git agentguard fetch fix
says hasDotgit
same "the refs" "$(git for-each-ref)" "$refs"
mv /root/good "$place"

step "A result never replaces the user's commits or the checked-out branch"
git branch --force agent/fix "$(git commit-tree -p "$first" -m mine "$first^{tree}")"
exits 125 "${laptop[@]}" git agentguard fetch fix
says 'agent/fix has changed'
git branch --force agent/fix "$first"
git -C /root/origin switch --quiet agent/fix
exits 125 "${laptop[@]}" git agentguard fetch 2
says 'agent/fix is checked out'
git -C /root/origin switch --quiet main
ok "${laptop[@]}" git agentguard fetch fix
same "the continued work" "$(git show agent/fix:continued) $(git rev-parse agent/fix~)" $'said\npiped '"$first"

# begin_task NAME SCRIPT: starts a run in its own process group, and waits for its command.
begin_task() {
    rm -f /root/said
    setsid env --default-signal "${run[@]}" --name "$1" -- sh -c "$2" </dev/null >/root/said 2>&1 &
    runner=$!
    eventually "its command runs" grep -qsx ready /root/said
}

step "Ctrl-C reaches the command, and its work is fetched"
begin_task stopped 'trap "echo caught >work; exit 5" INT; echo ready; while :; do sleep 0.1; done'
kill -INT -- "-$runner"
wait $runner || true
eventually "the result has arrived" quietly git rev-parse --quiet --verify agent/stopped
same "the work" "$(git show agent/stopped:work)" caught

step "A dropped connection loses no work"
LAPTOP_SHELL='dash'
begin_task dropped 'echo early >work; echo ready; sleep 2; echo unheard; sleep 0.5; echo unheard; echo late >>work'
kill -KILL -- "-$runner"
ok "${laptop[@]}" git agentguard fetch dropped
same "the work" "$(git show agent/dropped:work)" $'early\nlate'

step "A command gets the terminal, and its work is fetched after --for ends it"
exits 143 "${laptop[@]}" script --quiet --return /dev/null \
    --command "git agentguard run box --name typed --for 1s -- sh -c 'test -t 0 && test -t 1 && echo terminal >work; exec sleep 100'"
same "the work" "$(git show agent/typed:work)" terminal

step "What cannot work is refused before a run starts"
git init --quiet vendored && git -C vendored commit --quiet --allow-empty --message x
exits 125 "${run[@]}" -- true
says 'vendored is a submodule'
rm -rf vendored
echo '*.log filter=lfs' >.gitattributes
exits 125 "${run[@]}" -- true
says 'added.log is stored with the filter lfs'
rm .gitattributes
sed -i 's/^protocol=1/protocol=0/' /usr/bin/git-agentguard
exits 125 "${run[@]}" -- true
says 'version 0, and the node version 1; update it: scp'
holds "no other run was started" last_run_is '.run == 5'
