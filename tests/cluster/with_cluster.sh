#!/usr/bin/env bash
# Run a command on the head node of a private SLURM cluster with two compute nodes. Needs root.
#
#   tests/cluster/with_cluster.sh sinfo
#
# The cluster has namespaces of its own. It cannot reach any other host, or any other SLURM on this
# one, and the kernel ends all its processes when the command ends.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:-} != --inside ]]; then
    exec unshare --net --uts --mount --pid --mount-proc --kill-child "$0" --inside "$@"
fi
shift
if [[ $$ -ne 1 ]]; then
    echo "--inside is only for this script's own call." >&2
    exit 2
fi

unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}" "${!SQUEUE_@}" RES_OPTIONS
mount -t tmpfs -o mode=755 cluster /run
export TEST_CLUSTER=/run/cluster SLURM_CONF=/run/cluster/slurm.conf
mkdir -p "$TEST_CLUSTER"/{state,node1,node2}
cp "$(dirname "$0")/slurm.conf" "$SLURM_CONF"

network=198.51.100  # reserved for documentation
printf '%s\n' "127.0.0.1 localhost" "$network.10 head" "$network.1 node1" "$network.2 node2" \
    > "$TEST_CLUSTER/hosts"
mount --bind "$TEST_CLUSTER/hosts" /etc/hosts
# As on many compute nodes, the name server never answers.
echo "nameserver $network.53" > "$TEST_CLUSTER/resolv.conf"
resolver=$(readlink -m /etc/resolv.conf)
[[ $resolver != /run/* ]] || install -D /dev/null "$resolver"
mount --bind "$TEST_CLUSTER/resolv.conf" "$resolver"
hostname head
ip link set lo up
ip link add name switch up type bridge
ip address add "$network.10/24" dev switch

mungekey --create --keyfile="$TEST_CLUSTER/munge.key"
munged --socket="$TEST_CLUSTER/munge.socket" --key-file="$TEST_CLUSTER/munge.key" \
    --log-file="$TEST_CLUSTER/munge.log" --pid-file="$TEST_CLUSTER/munge.pid" \
    --seed-file="$TEST_CLUSTER/munge.seed"
slurmctld

for number in 1 2; do
    node=node$number
    ip netns add "$node"
    ip link add name "$node" up master switch type veth peer name eth0 netns "$node"
    ip -n "$node" address add "$network.$number/24" dev eth0
    ip -n "$node" link set lo up
    ip -n "$node" link set eth0 up
    ip -n "$node" neighbour add "$network.53" lladdr 02:00:00:00:00:53 dev eth0
    nsenter --net="/run/netns/$node" unshare --uts sh -c "hostname $node && slurmd"
done

for _ in {1..60}; do
    if [[ $(sinfo --noheader --partition=normal --states=idle --format=%D) == 2 ]]; then
        "$@"  # not `exec`: this shell reaps the cluster's orphans
        exit
    fi
    sleep 1
done
tail "$TEST_CLUSTER"/*.log >&2
echo "The cluster did not start." >&2
exit 1
