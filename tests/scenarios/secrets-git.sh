#!/bin/bash
# Checks that a git secret applies only to the listed repositories and branches.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

# Runs the node's git in the container's network namespace, with the container's trusted
# certificates.
git_in() { attempt in-netns-of 101 env GIT_SSL_CAINFO="/proc/$(init_of 101)/root/etc/ssl/certs/ca-certificates.crt" git "$@"; }

branches_of() { git --git-dir "/srv/git/$1.git" for-each-ref --format '%(refname:short)' | paste -sd' '; }

serve_apis
cd /root
git config --global user.name agent
git config --global user.email agent@example.org
git config --global init.defaultBranch main
git init --quiet seed
git -C seed commit --quiet --allow-empty --message first
for repository in me/app me/other; do git clone --quiet --bare seed /srv/git/$repository.git; done
sandbox 101
set_secret github made-up-token --repo me/app --branches 'agent/*'
ok agentguard set 101 --egress strict --secrets github

step "The container can clone only the listed repository"
git_in clone https://github.com/me/app.git
same "git's status" $status 0
server_saw "authorization: Basic $(printf x-access-token:made-up-token | base64)"
git_in clone https://github.com/me/other.git
says 'remote: agentguard: the secret github applies only to these repositories: me/app'

step "Where the policy allows the host, a public repository is cloned without the token"
ok agentguard allow 101 github.com
: >"$api_log"
git_in clone https://github.com/me/other.git public
same "git's status" $status 0
server_missed authorization
git_in -C public push origin HEAD:agent/work
says 'remote: agentguard: the secret github applies only to these repositories: me/app'

step "The container can push only to the listed branches"
head -c "${PUSH_SIZE:-5M}" /dev/urandom >app/large
git -C app add large
git -C app commit --quiet --message work
git -C app tag agent/tag
for refs in HEAD:main 'HEAD:agent/one HEAD:other' agent/tag :main; do
    read -ra refs <<<"$refs"
    git_in -C app push origin "${refs[@]}"
    says 'remote rejected.*agentguard: the secret may push only to agent/\*'
done
same "its branches" "$(branches_of me/app)" main
git_in -C app push origin HEAD:agent/work
same "its branches" "$(branches_of me/app)" 'agent/work main'
log_shows 101 'POST github.com/me/app.git/git-receive-pack  200  sent [0-9]{7,} B'

step "Push options could act on other branches, so they are refused"
git --git-dir /srv/git/me/app.git config receive.advertisePushOptions true
ok git -C app push --push-option merge_request.create /srv/git/me/app.git HEAD:agent/direct
git_in -C app push --push-option merge_request.create origin HEAD:agent/options
says 'remote rejected.*push options are not allowed'
git_in -C app push origin :agent/direct
same "its branches" "$(branches_of me/app)" 'agent/work main'

step "A fetch that git compresses"
for n in {1..60}; do git -C app commit --quiet --allow-empty --message "own $n"; done
git -C seed commit --quiet --allow-empty --message second
git -C seed push --quiet /srv/git/me/app.git main
git_in -C app fetch
same "git's status" $status 0
server_saw 'content-encoding: gzip'

step "The GitHub API allows reads and new pull requests, but no writes to branches"
asks 101 --data '{}' https://api.github.com/repos/me/app/pulls
server_saw 'authorization: Bearer made-up-token'
for request in 'PUT me/app/contents/file' 'PATCH me/app/git/refs/heads/main' 'GET me/other'; do
    asks 101 --request "${request% *}" "https://api.github.com/repos/${request#* }"
    says 'status 403'
done

step "Setting new options does not silently drop the secret's limits"
exits 2 sh -c "echo made-up | agentguard secret set github --path '/repos/me/app/issues'"
says 'add --yes'
exits 2 agentguard secret set github --repo me/app --path /graphql --yes
says 'would bypass --repo and --branches'

step "A git host on the LAN needs no allow entry, and keeps its address"
dns-record git.example.org 192.168.10.20
front lanhost 3000
set_secret gitea made-up-gitea --host git.example.org:3000 --header 'Authorization: token {}' --repo me/other
says 'git.example.org:3000 at 192.168.10.20'
ok agentguard set 101 --secrets github,gitea
git_in clone https://git.example.org:3000/me/other.git
same "git's status" $status 0
server_saw 'authorization: token made-up-gitea'
git_in -C other push origin HEAD:agent/work
says 'remote: agentguard: the secret gitea may not push'
asks 101 https://git.example.org:3000/api/v1/users/me/tokens
says 'status 403'
asks 101 --insecure https://192.168.10.20:3000/
server_missed .
ok agentguard allow 101 192.168.10.20:3000
asks 101 --insecure https://192.168.10.20:3000/
says 'hello from'
server_missed made-up

step "With --address, the host needs no DNS record"
dns-record git.example.org
set_secret gitea made-up-gitea --host git.example.org:3000 --address 192.168.10.20 --basic agent --yes
asks 101 https://git.example.org:3000/
server_saw 'authorization: Basic'
