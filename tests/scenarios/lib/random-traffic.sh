# shellcheck shell=bash disable=SC2154 # containers.sh has $policy_file
# Generates random policies for CT 101, and random packets with a tag that identifies each on
# arrival. Do not use $RANDOM in a subshell, because bash reseeds it there.

own_address=192.168.10.51
# Addresses at and around the boundaries of the networks in the policies.
neighbours=(192.168.10.{15,16,21,31,32})
destinations=(192.168.10.{1,5,20} "${neighbours[@]}" 192.168.20.30 10.0.0.{20,21} 172.31.255.255 172.32.0.0
    100.64.0.7 169.254.7.7 198.51.100.{10,53} 203.0.113.{10,127,128})
declare -A callers=([192.168.10.20]=lanhost [192.168.10.15]=lanhost [192.168.10.31]=lanhost
    [192.168.20.30]=admin [10.0.0.20]=far)
caller_list=(192.168.10.{15,20,31} 192.168.20.30 10.0.0.20)
networks=(192.168.10.{1,5,20} 192.168.10.16/28 192.168.0.0/16 10.0.0.20 10.0.0.0/8 203.0.113.0/25 198.51.100.53 0.0.0.0/0)
ranges=(22 53 60-70 80 81 8000-8010 1-1024)
ports=(21 22 53 53 59 60 67 70 71 80 81 1024 1025 8000 8006 8010 8011)

tag=20000 picked='' planned=()
declare -A outbox=() question=() answer=() policy_of=()

pick() {
    shift $((RANDOM % $#))
    picked=$1
}

# record HOST FAMILY HOOK MATCH: records arriving packets. The chain runs last, after any firewall
# on the host.
record() {
    local there=(run_on "$1")
    [ "$1" != pve1 ] || there=()
    "${there[@]}" nft -f - <<RULES
table $2 tags {
    set ports { type inet_service; flags dynamic; }
    set ids { typeof icmp id; flags dynamic; }
    chain seen {
        type filter hook $3 priority 500;
        $4 tcp flags syn add @ports { tcp sport }
        $4 meta l4proto udp add @ports { udp sport }
        $4 icmp type echo-request add @ids { icmp id }
    }
}
RULES
}

prepare_traffic() {
    local address
    for address in "${neighbours[@]}"; do ip -n lanhost address add "$address/24" dev eth0; done
    record router netdev 'ingress device lan' "ip saddr $own_address"
    record lanhost netdev 'ingress device eth0' "ip saddr $own_address"
    record pve1 inet input "ip saddr $own_address"
    record 101 netdev 'ingress device eth0' "ip daddr $own_address"
}

arrived_tags() {
    {
        for host in router lanhost 101; do run_on $host nft --json list table netdev tags; done
        nft --json list table inet tags
    } | jq '.nftables[].set.elem // empty | .[]'
}

# plan_packet in|out PROTOCOL PEER PORT
plan_packet() {
    planned+=($((++tag)))
    case $1-$2 in
    out-icmp) question[$tag]=$3 ;;
    out-*) question[$tag]=$3:$4/$2 ;;
    in-*) question[$tag]="--inbound=$4/$2 from $3" ;;
    esac
    case $1 in
    out) outbox[101]+=" $tag,$2,$own_address,$3,$4" ;;
    in) outbox[${callers[$3]}]+=" $tag,$2,$3,$own_address,$4" ;;
    esac
}

send_packets() {
    local host
    for host in "${!outbox[@]}"; do
        # shellcheck disable=SC2086 # a word for each packet
        run_on "$host" "${BASH_SOURCE%/*}/tagged-packets" ${outbox[$host]}
    done
    outbox=()
}

all_arrived() { [ -z "$(comm -23 <(printf '%s\n' "${planned[@]}") <(arrived_tags | sort))" ]; }

# apply_random_policy [DOOR]
apply_random_policy() {
    local allow=${1:+"'$1', "} inbound='' deny='' egress entry n
    for ((n = RANDOM % 6; n > 0; n--)); do
        pick "${networks[@]}" && entry=$picked
        pick '' '' '' "${ranges[@]/#/:}" && entry+=$picked
        pick '' /tcp /udp && allow+="'$entry$picked', "
    done
    for ((n = RANDOM % 5; n > 0; n--)); do
        pick "${ranges[@]}" && entry=$picked
        pick '' /udp && entry+=$picked
        pick '' '' '' "${networks[@]/#/ from }" && inbound+="'$entry$picked', "
    done
    pick '' '' "'203.0.113.0/25'" "'198.51.100.53', '172.32.0.0/16'" && deny=$picked
    pick internet internet internet internet none && egress=$picked
    pick '' 'dns = []' "dns = ['10.0.0.20', '192.168.10.20']"
    policy_now=$(printf '%s\n' '[container.101]' "allow = [$allow]" "inbound = [$inbound]" "deny = [$deny]" \
        "$picked" "egress = '$egress'")
    echo "$policy_now" >"$policy_file"
    # Any change applies the whole policy. No test packet is sent to this destination.
    agentguard allow 101 10.9.9.9:9 >/tmp/applied 2>&1 || grep -q "in its policy, but not open" /tmp/applied ||
        abort "cannot apply $policy_now: $(cat /tmp/applied)"
}

# Generates the admin's own part of 101.fw.
random_rules() {
    local rule
    printf '[RULES]\n'
    for _ in {1..6}; do
        pick 'OUT DROP -dest' 'OUT DROP -dest' 'OUT ACCEPT -dest' 'IN DROP -source' && rule=$picked
        pick "${networks[@]}" && rule+=" $picked"
        pick tcp udp && rule+=" -p $picked"
        pick "${ranges[@]}" && echo "$rule -dport ${picked/-/:}"
    done
}

# try_random_packets COUNT: sends random packets, and runs `explain` for each.
try_random_packets() {
    local n direction protocol peer each
    planned=()
    for ((n = 0; n < $1; n++)); do
        pick out out out in && direction=$picked
        if [ "$direction" = out ]; then
            pick tcp tcp udp udp icmp && protocol=$picked
            pick 192.168.10.{1,5,20} "${destinations[@]}" && peer=$picked
        else
            pick tcp udp && protocol=$picked
            pick "${caller_list[@]}" && peer=$picked
        fi
        pick "${ports[@]}"
        plan_packet "$direction" "$protocol" "$peer" "$picked"
    done
    send_packets
    for each in "${planned[@]}"; do
        policy_of[$each]=$policy_now
        answer[$each]=$(agentguard explain 101 "${question[$each]}" --json) || [ $? = 1 ] ||
            abort "explain could not run for ${question[$each]}"
    done
}

# compare LEAST LAYER...: asserts that `explain` agrees with every packet, that at least LEAST
# packets arrived and at least LEAST did not, and that each layer blocked some.
compare() {
    local each state layer expected
    local -A came=() tally=()
    for each in $(arrived_tags); do came[$each]=1; done
    while read -r each state layer; do
        expected=blocked
        [ -z "${came[$each]:-}" ] || expected=open
        tally[$expected]=$((${tally[$expected]:-0} + 1))
        [ "$state" = open ] || tally[$layer]=$((${tally[$layer]:-0} + 1))
        same "${question[$each]} under ${policy_of[$each]//$'\n'/; }" "$state" $expected
    done < <(for each in "${!answer[@]}"; do echo "[$each, ${answer[$each]}]"; done |
        jq --raw-output '"\(.[0]) \(.[1].state) \(.[1].decided_by)"')
    echo "  ${tally[open]:-0} arrived, and ${tally[blocked]:-0} did not"
    for each in open blocked; do holds "at least $1 were $each" test "${tally[$each]:-0}" -ge "$1"; done
    for each in "${@:2}"; do holds "the layer $each blocked some" test "${tally[$each]:-0}" -gt 0; done
    answer=()
}
