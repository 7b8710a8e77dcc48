# shellcheck shell=sh
# Turns the directory WORK-TREE, which holds the uploaded pack, into a repository. Runs in the copy.
# The arguments are WORK-TREE BRANCH HEAD SNAPSHOT USER-NAME USER-EMAIL.
set -e
command -v git >/dev/null || { echo "the sandbox has no git; install it, and take a new base" && exit 1; }
cd "$1"
if [ -d .agentguard-conversation ]; then
    cp -Rp .agentguard-conversation/. "$HOME"
    rm -rf .agentguard-conversation
fi
[ "$(ls -A)" = .agentguard-pack ] || { echo "the base already has files in $1; remove them, and take a new base" && exit 1; }

if [ ${#3} = 64 ]; then git init --quiet --object-format=sha256; else git init --quiet; fi
git index-pack --stdin <.agentguard-pack >/dev/null
rm .agentguard-pack
git config user.name "$5"
git config user.email "$6"
git symbolic-ref HEAD "refs/heads/$2"
git update-ref HEAD "$3"

# Check out the user's working tree, and leave its differences from HEAD uncommitted.
git read-tree --reset -u "$4"
git ls-files -z --cached --ignored --exclude-standard >.git/agentguard-ignored
git reset --quiet
# Files that the user added although they are ignored must stay known to git.
if [ -s .git/agentguard-ignored ]; then
    git --literal-pathspecs add --force --intent-to-add --pathspec-from-file=.git/agentguard-ignored --pathspec-file-nul
fi
rm .git/agentguard-ignored
