#!/bin/bash
# Logs in to a sandbox from the admin's machine, with the block that `ssh-config` prints.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"

laptop=(ip netns exec admin)
node=root@192.168.10.5
public_key=/etc/ssh/ssh_host_ed25519_key.pub

# in_guest SCRIPT: runs the script as root in CT 101, with this function's standard input.
in_guest() { lxc-attach --name 101 --clear-env -- sh -ec "PATH=/usr/sbin:/usr/bin; $1"; }

has_exited() { ! kill -0 "$1" 2>/dev/null; }

cd /tmp
policy <<<$'[defaults]\nsnapshots = "off"\ninbound = []'
create 101 --hostname claude
create 102 --hostname plain
start 101
ok "${laptop[@]}" ssh root@192.168.10.51 true

step "The block is installed as the manual describes"
exits 2 agentguard ssh-config --via root@pve:2222
says 'Host entry'
ok agentguard ssh-config --json
json '.via == "root@pve1" and (.config | contains("ProxyCommand"))'
mkdir -p /root/.ssh
"${laptop[@]}" ssh -n $node agentguard ssh-config --via $node >/root/.ssh/agentguard
printf 'Include agentguard\nHost *\nForwardAgent yes\n' >/root/.ssh/config

step "An unguarded container is refused, and is not started"
exits 255 "${laptop[@]}" ssh plain.agentguard true
says 'CT 102 is not guarded'
holds "CT 102 is still stopped" is_down 102

step "The guest gets git, SFTP, the user agent, and a new host key at the next start"
# The node's git brings its own libraries, which may be newer than the guest's.
mkdir git
mapfile -t libraries < <(ldd /usr/bin/git | grep -oP '/\S+(?= \(0x)')
cp /usr/bin/git "${libraries[@]}" git/
tar --create git | in_guest 'tar -xf - -C /usr/lib'
in_guest 'cat >/usr/bin/git' <<'SCRIPT'
#!/bin/sh
exec /usr/lib/git/ld-linux* --argv0 "$0" --library-path /usr/lib/git /usr/lib/git/git "$@"
SCRIPT
ssh-keygen -q -t ed25519 -N '' -f new_key
in_guest 'cat >/etc/sshd/host_key' <new_key
in_guest "mkdir -p /etc/ssh /home/agent; cat >$public_key" <new_key.pub
# On Proxmox's own code, only root can enter the root directory of a new btrfs subvolume.
in_guest 'echo "Subsystem sftp internal-sftp" >>/etc/sshd/config
    chmod 755 / /usr/bin/git
    ln -s git /usr/bin/git-receive-pack
    echo agent:x:1000:1000::/home/agent:/bin/bash >>/etc/passwd
    echo "agent:*:19000:0:99999:7:::" >>/etc/shadow
    cp -r /root/.ssh /home/agent/
    git init -q --bare /home/agent/app
    chown -R 1000:1000 /home/agent' </dev/null
stop 101
guard 101

step "The reason for a refused start reaches the client"
exits 255 "${laptop[@]}" ssh claude.agentguard true
says 'would lock you out' 'agentguard datacenter allow 192.168.20.30'
ok agentguard datacenter allow 192.168.20.30 --yes

step "A login starts the stopped sandbox, which has no inbound port"
# shellcheck disable=SC2016 # the guest's shell expands it
exits 7 "${laptop[@]}" ssh-agent ssh Claude.agentguard 'echo "$USER@$(hostname) socket=$SSH_AUTH_SOCK."; exit 7'
says 'starting CT 101' 'agent@claude socket=\.'
exits 255 "${laptop[@]}" ssh -o ConnectTimeout=1 root@192.168.10.51 true
says 'timed out'

step "scp, git push and -L work"
"${laptop[@]}" ssh -n -L 2222:127.0.0.1:22 root@101.agentguard 'echo ready; sleep 100' >session 2>&1 &
session=$!
head --bytes 3M /dev/urandom >data
ok "${laptop[@]}" scp data claude.agentguard:
same "the copied file" "$(in_guest 'sha256sum </home/agent/data' </dev/null)" "$(sha256sum <data)"
git init --quiet app
git -C app -c user.name=admin -c user.email=admin@example.org commit --quiet --allow-empty --message first
ok "${laptop[@]}" git -C app push claude.agentguard:app HEAD:refs/heads/input
same "the pushed commit" "$(in_guest 'cat /home/agent/app/refs/heads/input' </dev/null)" "$(git -C app rev-parse HEAD)"
eventually "the session is open" grep -q ready session
ok "${laptop[@]}" ssh-keyscan -t ed25519 -p 2222 127.0.0.1
holds "the forwarded port leads to the guest" grep -qF "$(cut -d' ' -f2 new_key.pub)" <<<"$out"

step "Only the guest's plain public key is trusted"
{ ssh-keygen -y -f /etc/node/keys/host; echo "* $(cat new_key.pub)"; } | in_guest "cat >$public_key"
exits 255 "${laptop[@]}" ssh claude.agentguard true
says 'Host key verification failed'
echo "@cert-authority * $(cat new_key.pub)" | in_guest "cat >$public_key"
exits 2 agentguard internal ssh known-hosts --user root claude.agentguard
says 'no valid public host key'

step "Mistakes are explained, and names stay text"
in_guest 'sed -i /^agent:/d /etc/passwd' </dev/null
exits 2 agentguard internal ssh known-hosts --user agent claude.agentguard
says 'ssh root@claude.agentguard'
touch /root/a.agentguard a.agentguard
exits 255 "${laptop[@]}" ssh '?.agentguard' true
says "invalid value '\?\.agentguard'"
printf 'Include agentguard\nHost *\nRemoteForward 7000 127.0.0.1:7\n' >/root/.ssh/config
exits 255 "${laptop[@]}" ssh root@claude.agentguard true
says 'a RemoteForward in'
printf 'Host *\nForwardAgent yes\nMatch all\nInclude agentguard\n' >/root/.ssh/config
exits 255 "${laptop[@]}" ssh root@claude.agentguard true
says 'move the agentguard block to the top'
echo 'Include agentguard' >/root/.ssh/config

step "A request for another node is forwarded once"
# pve2 has this node's address, so the forwarded request finds the container elsewhere again.
cluster_with pve2=192.168.10.5 pve3
plant_guest pve2/lxc/201.conf <<<$'hostname: far\nhookscript: local:snippets/agentguard'
plant_guest pve3/lxc/301.conf <<<$'hostname: down\nhookscript: local:snippets/agentguard'
exits 255 "${laptop[@]}" ssh far.agentguard true
says 'was forwarded to this node, but far is now on node pve2'
exits 2 agentguard internal ssh proxy down.agentguard
says 'pve3, which is offline'
leave_cluster

step "A quarantine ends the open session, and refuses new ones"
holds "the session is still open" kill -0 $session
ok agentguard quarantine 101
eventually "the session has ended" has_exited $session
ok cat session
says 'CT 101 is quarantined'
exits 255 "${laptop[@]}" ssh claude.agentguard true
says 'CT 101 is quarantined'
