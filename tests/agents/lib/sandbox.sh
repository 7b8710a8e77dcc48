# shellcheck shell=bash disable=SC2034,SC2154,SC2016 # the other libraries set the variables; the guest expands its own code
# Creates a sandbox with real agents, and checks what they do in it. Source this file after scenarios/lib/all.sh,
# internet.sh and terminal.sh.

declare -A secret_of=([claude]=anthropic [codex]=openai [gemini]=gemini)
declare -A host_of=([claude]=api.anthropic.com [codex]=api.openai.com [gemini]=generativelanguage.googleapis.com)
# The words that precede a task on the command line.
declare -A task_command_of=([claude]='claude -p' [codex]='codex exec' [gemini]='gemini --yolo -p')
# Text that appears once the agent accepts a message.
declare -A prompt_of=([claude]='bypass permissions on' [codex]='permissions: YOLO' [gemini]='Type your message')

# create_sandbox HOSTNAME AGENT...: stores each agent's key, and creates a sandbox that has them.
create_sandbox() {
    local hostname=$1 agent secrets=()
    shift
    for agent; do
        secrets+=("${secret_of[$agent]}")
        ok sh -c 'echo "$1" | agentguard secret set "$0"' "${secrets[-1]}" "${api_keys[${secrets[-1]}]}"
    done
    time_limit=1200 ok agentguard create --hostname "$hostname" --agent "$(IFS=, && echo "$*")" --secrets "$(IFS=, && echo "${secrets[*]}")" \
        --template "$TEMPLATE" --disk 0 --ssh-key /etc/node/keys/admin.pub "${verify_targets[@]}"
}

# make_repository DIR
make_repository() {
    git init --quiet --initial-branch main "$1"
    git -C "$1" -c user.name=admin -c user.email=admin@example.org commit --quiet --allow-empty --message start
}

# billed_to CREDENTIAL-REGEX HOST: asserts that the model answered since the log was cleared, and only for this
# credential. Clears the log.
billed_to() {
    local answered
    answered=$(grep -E "^200 POST $2/" "$models_log" || true)
    holds "$2 answered" test -n "$answered"
    same "requests with other credentials" "$(grep -vE "^\S+ \S+ \S+ (Bearer )?$1\$" <<<"$answered")" ''
    : >"$models_log"
}

denials_of() {
    agentguard log "$1" --json | jq --compact-output '.events[] | select((.kind | IN("blocked", "lookup")) or .request.refused)'
}

was_denied() { grep -qF "$2" <<<"$(denials_of "$1")"; }

# nothing_denied CT: asserts that the container's log has no blocked packet, denied lookup or refused request. A
# deliberate lookup first shows that denials are logged, and that the log is up to date.
nothing_denied() {
    local marker=marker-$checks.example.com
    fails agentguard exec "$1" -- getent hosts "$marker."
    eventually "the log shows a denied lookup" was_denied "$1" "$marker"
    same "what CT $1 was denied" "$(denials_of "$1" | sed '/"name":"marker-/d')" ''
}

# commits CT AGENT [RUN-OPTION...]: asserts that a run of the agent produces a commit, and is denied nothing.
commits() {
    local agent=$2 result command
    result=$(mktemp --directory)
    read -ra command <<<"${task_command_of[$agent]}"
    : >"$models_log"
    ok agentguard run "$1" --copy /root/app:/srv/app --out "/srv/app:$result" --report "$result.json" "${@:3}" -- \
        "${command[@]}" "RUN[[echo $agent >work && git add work && git commit -m by-$agent]]"
    says 'The command has run'
    omits 'denied'
    same "the commit" "$(git -C "$result" log -1 --format='%an: %s')" "agent: by-$agent"
    same "the committed file" "$(git -C "$result" show HEAD:work)" "$agent"
    ok cat "$result.json"
    json '.denied == [] and all(.requests[]; .refused == 0) and .transcript != null'
}

# converses CT AGENT DIRECTORY: asserts that the agent opens at its prompt without a key being pressed, and answers.
converses() {
    : >"$models_log"
    open_terminal agentguard exec "$1" --workdir "$3" -- "$2"
    if await_screen "${prompt_of[$2]}"; then
        # Some questions appear only after the prompt.
        sleep 2
        type_line 'SHOUT[[good morning]]'
        holds "$2 answers" await_screen 'GOOD MORNING'
    else
        fail "$2 did not open at its prompt"
    fi
    close_terminal
}

# sign_in_to_claude CT: signs in as a user would, by pasting the code from the browser.
sign_in_to_claude() {
    accept_credential made-up-code
    open_terminal agentguard exec "$1" -- claude auth login
    holds "claude asks for the code" await_screen 'Paste code here'
    type_line 'made-up-code#state'
    holds "claude signs in" await_screen 'Login successful'
    close_terminal
}
