#!/bin/bash
# A throwaway Slurm cluster on one Debian machine. Run it as root.
#
#   test-cluster.sh up               install what is missing, start, wait until the nodes are idle
#   test-cluster.sh login [COMMAND]  open a shell, or run a command, as the cluster's ordinary user
#   eval "$(test-cluster.sh env)"    point this shell at the cluster, to use it as its admin
#   test-cluster.sh down             end the daemons and their jobs, remove the network
#   test-cluster.sh install          only install the programs, and add the user
#   test-cluster.sh image            build the image from containers/, and print its path
#   test-cluster.sh thin-image       build one in seconds that borrows this machine's .venv
#   test-cluster.sh on NODE COMMAND  run a command on a node, outside Slurm
#   test-cluster.sh crash NODE       kill everything on a node
#   test-cluster.sh boot NODE        start it again
#   test-cluster.sh link STATE       make the link between the two nodes cut, slow or whole
#   test-cluster.sh controller WHAT  stop or start Slurm's controller
#
# This machine is the login node. The controller and the two nodes each have their own network
# and host name, on a bridge with no route out, and share the file system. Each node has four fake
# GPUs: Slurm hands them out and CUDA can't use them, so train with train.device=cpu.
# /var/tmp/simclr-hpc-NAME/small is a shared disk of 64 MB, for filling up.
set -euo pipefail

NAME=${TEST_CLUSTER_NAME:-node}             # the nodes are ${NAME}1 and ${NAME}2; 9 letters at most
NET=${TEST_CLUSTER_NET:-10.231.0}           # .1 is this machine, .2 the controller, .11 and .12 the nodes
PROCTRACK=${TEST_CLUSTER_PROCTRACK:-cgroup} # or linuxproc, which signals a task's children too
SLURM=${TEST_CLUSTER_SLURM:-24.11}          # or 22.05, which runs without accounting
LOGIN=simclr-test                           # the ordinary user
STATE=/run/simclr-hpc-$NAME                 # short, because it holds Unix sockets
DISKS=/var/tmp/simclr-hpc-$NAME             # each host's own disk
TOOLS=/var/cache/simclr-hpc-test-cluster
ROOT=$(dirname "$(dirname "$(readlink -f "$0")")")
PARTS=$ROOT/slurm/test-cluster
HEAD=${NAME}0
NODES=("${NAME}1" "${NAME}2")

export SLURM_CONF=$STATE/slurm.conf
PROGRAMS=$TOOLS/slurm-$SLURM/programs:$TOOLS/apptainer/bin
PATH=$PROGRAMS:$PATH:/usr/sbin:/sbin

fail() { echo "error: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

# wait_for SECONDS COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "gave up waiting for '$*'. The logs are in $STATE/log."
        sleep 0.1
    done
}

# shellcheck source=slurm/test-cluster/install.sh
source "$PARTS/install.sh"
# shellcheck source=slurm/test-cluster/hosts.sh
source "$PARTS/hosts.sh"
# shellcheck source=slurm/test-cluster/site.sh
source "$PARTS/site.sh"
# shellcheck source=slurm/test-cluster/images.sh
source "$PARTS/images.sh"

nodes_are_idle() { [[ $(sinfo --noheader --partition=low --format='%D %T') == "2 idle" ]]; }

up() {
    [[ ! -e /run/netns/$HEAD ]] || fail "the cluster is already up. End it with: $0 down"
    install_tools
    [[ -z $(ip route show "$NET.0/24") ]] || fail "$NET.0/24 is in use. Set TEST_CLUSTER_NET."
    umount --lazy "$DISKS/small" 2>/dev/null || true
    rm -rf "$STATE" "$DISKS"
    mkdir -p "$STATE"/{log,spool,state,sys}
    trap down EXIT
    add_hosts
    write_config

    mungekey --create --keyfile="$STATE/munge.key"
    start_daemon "$HEAD" munged --foreground --socket="$STATE/munge.socket" \
        --key-file="$STATE/munge.key" --pid-file="$STATE/munged.pid" --seed-file="$STATE/munge.seed"
    wait_for 10 munge --no-input --socket="$STATE/munge.socket"
    [[ $SLURM == 22.05 ]] || start_accounting
    start_daemon "$HEAD" slurmctld -D
    wait_for 30 scontrol show partition
    for node in "${NODES[@]}"; do start_daemon "$node" slurmd -D; done
    wait_for 30 nodes_are_idle

    trap - EXIT
    echo "The cluster is up. To use it: $0 login"
}

down() {
    local host
    for host in "${NODES[@]}" "$HEAD"; do
        [[ -e /run/netns/$host ]] || continue
        crash "$host"
        ip link delete "$host-veth" 2>/dev/null || true
        ip netns delete "$host"
        find /sys/fs/cgroup -depth -type d -path "*/slurm_$host*" -delete 2>/dev/null || true
    done
    ip link delete "$NAME-br" 2>/dev/null || true
    # Podman leaves a process behind on the login node, which holds its namespaces.
    pkill --pidfile "$DISKS/login/libpod/tmp/pause.pid" --uid "$LOGIN" 2>/dev/null || true
    umount --lazy "$DISKS/small" 2>/dev/null || true
    rm -rf "$DISKS"
}

print_env() {
    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
    # shellcheck disable=SC2016
    printf 'export PATH=%q:"$PATH"\n' "$PROGRAMS"
}

[[ ${1:-} == env || $EUID == 0 ]] || fail "the test cluster needs root, for its network namespaces."
case ${1:-} in
    up) up ;;
    down) down ;;
    env) print_env ;;
    login) exec unshare --mount "$0" inside-login "${@:2}" ;;
    image) build_image ;;
    thin-image) build_thin_image ;;
    install) install_tools ;;
    # Not "ip netns exec": its fresh /sys has no cgroups.
    on) exec nsenter --net="/run/netns/${2:?which node?}" unshare --uts --mount "$0" inside-host "${@:2}" ;;
    crash) crash "${2:?which node?}" ;;
    boot) start_daemon "${2:?which node?}" slurmd -D ;;
    link) set_link "${2:?cut, slow or whole?}" ;;
    controller) set_controller "${2:?stop or start?}" ;;
    inside-host) inside_host "${@:2}" ;;
    inside-login) inside_login "${@:2}" ;;
    *) sed -n '2,/^set /s/^# \?//p' "$0" >&2; exit 2 ;;
esac
