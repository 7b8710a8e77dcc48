# shellcheck shell=sh
# Commits whatever is uncommitted, and writes the result: the commit's id, padded to 64 bytes, and a
# pack of the new objects. Runs in the copy. The arguments are WORK-TREE RESULT HEAD.
# Exits with status 3 if the copy has work that the result lacks.
set -e
rm -f "$2"
cd "$1"

# A copy of the index is used, because a killed git may have left the original locked.
export GIT_INDEX_FILE="$1/.git/agentguard-index"
rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
[ ! -e .git/index ] || cp -p .git/index "$GIT_INDEX_FILE"

# git records a nested repository without its files, so each one's .git is moved aside.
# shellcheck disable=SC2016 # the inner shells expand it
{
    git ls-files -z --stage | xargs -0 -r sh -ec 'for entry; do
        case $entry in 160000*) git update-index --force-remove -- "${entry#*	}" ;; esac
    done' sh
    git ls-files -z --others --exclude-standard | xargs -0 -r sh -ec 'for path; do
        case $path in */) find "./$path" -name .git -prune -exec sh -ec "mv \"\$0\" \"\$(mktemp -d .git/nested.XXXXXX)/git\"" {} ";" ;; esac
    done' sh
}
git add --all
tree=$(git write-tree)
commit=$(git rev-parse --verify HEAD)
if [ "$tree" != "$(git rev-parse "$commit^{tree}")" ]; then
    commit=$(git commit-tree --no-gpg-sign -p "$commit" -m 'Add the changes that were left uncommitted' "$tree")
fi

# The first commit is absent if the command has replaced the repository.
known=
! git cat-file -e "$3" 2>/dev/null || known=^$3
{
    printf '%-64s' "$commit"
    printf '%s\n' "$commit" ${known:+"$known"} | git pack-objects --revs --thin --stdout --quiet
} >"$2.partial"
mv "$2.partial" "$2"

# Look for nested repositories, commits of other branches and stashes, and dirty linked worktrees.
unset GIT_INDEX_FILE
others=$(
    find .git -maxdepth 1 -name 'nested.*'
    git rev-list --max-count=1 --exclude='refs/remotes/*' --exclude='refs/tags/*' --all "^$commit" ${known:+"$known"}
    git worktree list --porcelain | sed -n '2,$s/^worktree //p' | while IFS= read -r path; do
        [ ! -e "$path/.git" ] || git -C "$path" status --porcelain
    done
)
[ -z "$others" ] || exit 3
